/* The server's routes. Addresses are relative, so the page also works behind a proxy's prefix. */

/**
 * @typedef {{type: 'text', text: string}|{type: 'image_url', image_url: {url: string}}} Part
 * @typedef {{role: string, content: string|Part[], reasoning_content?: string}} Message
 * @typedef {{delta: {content?: string, reasoning_content?: string}, finish_reason: string?}} Choice
 * @typedef {{choices?: Choice[], usage?: {completion_tokens: number}, error?: {message: string}}} Chunk
 * @typedef {{running: number, waiting: number, pages: number, free_pages: number}} Health
 */

export class Refusal extends Error {
    /** @param {number} status @param {string} message */
    constructor(status, message) {
        super(message);
        this.status = status;
    }
}

/** @type {(route: string, key: string, options?: RequestInit) => Promise<Response>} */
const call = async (route, key, options = {}) => {
    const headers = {
        'Content-Type': 'application/json',
        ...(key ? { Authorization: `Bearer ${key}` } : {}),
    };
    const response = await fetch(route, { ...options, headers });
    if (response.ok) return response;
    const body = await response.json().catch(() => null);
    throw new Refusal(response.status, body?.error?.message ?? `${response.status} ${response.statusText}`);
};

/** @type {() => Promise<Health>} */
export const health = async () => (await call('health', '')).json();

/** @type {(key: string) => Promise<string>} */
export const modelName = async key => (await (await call('v1/models', key)).json()).data[0].id;

/** Throws unless the stream comes to its proper end.
 * @type {(request: object, key: string, signal: AbortSignal, take: (chunk: Chunk) => void) => Promise<void>} */
export const streamChat = async (request, key, signal, take) => {
    const streaming = { stream: true, stream_options: { include_usage: true, continuous_usage_stats: true } };
    const body = JSON.stringify({ ...request, ...streaming });
    const response = await call('v1/chat/completions', key, { method: 'POST', body, signal });
    const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
    let unfinished = '';
    while (reader) {
        const piece = await reader.read();
        if (piece.done) break;
        const events = (unfinished + piece.value).split('\n\n');
        unfinished = events.pop() ?? '';
        for (const event of events.filter(text => text.startsWith('data: '))) {
            if (event === 'data: [DONE]') return;
            /** @type {Chunk} */
            const chunk = JSON.parse(event.slice('data: '.length));
            if (chunk.error) throw new Error(chunk.error.message);
            take(chunk);
        }
    }
    throw new Error('the connection closed before the answer ended');
};
