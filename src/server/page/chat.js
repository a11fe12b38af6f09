/* The conversation and its controls. Nothing outlives the tab, the API key included. */
import { health, modelName, Refusal, streamChat } from './api.js';
import { copyButton } from './copy.js';
import { element, showMarkdown } from './markdown.js';

/** @typedef {import('./api.js').Message} Message */

const POLL_MS = 1000,
    NEAR_END_PX = 60,
    UNAUTHORIZED = 401;

/** @type {<T extends HTMLElement>(id: string, kind: new () => T) => T} */
const find = (id, kind) => {
    const found = document.getElementById(id);
    if (!(found instanceof kind)) throw new Error(`the page lacks #${id}`);
    return found;
};

/** @type {(id: string) => HTMLElement} */
const part = id => find(id, HTMLElement);
const settings = find('settings', HTMLFormElement),
    composer = find('composer', HTMLFormElement);
const message = find('message', HTMLTextAreaElement),
    system = find('system', HTMLTextAreaElement);
const key = find('key', HTMLInputElement),
    picker = find('picker', HTMLInputElement),
    effort = find('effort', HTMLSelectElement);

/** @type {Message[]} */
let history = [];
/** @type {AbortController?} */
let answering = null;

/** @type {(isShown: boolean) => void} */
const showSettings = isShown => {
    settings.hidden = !isShown;
    part('show-settings').setAttribute('aria-expanded', String(isShown));
};

/** @type {(problem: unknown) => void} */
const showProblem = problem => {
    part('problem').hidden = !problem;
    part('problem').textContent = problem instanceof Error ? problem.message : '';
    if (problem instanceof Refusal && problem.status === UNAUTHORIZED) {
        showSettings(true);
        key.focus();
    }
};

/** One answer as it grows. It is drawn once a frame, however fast tokens come. */
class Answer {
    reasoning = '';
    content = '';
    ending = '';
    nTokens = 0;
    speed = 0;
    /** @type {{ms: number, nTokens: number}?} */
    first = null;
    isDrawn = true;

    reasoningView = element('p');
    fold = element('details', [element('summary', ['Reasoning']), this.reasoningView], { hidden: true });
    text = element('div', [], { className: 'text' });
    footer = element('footer', ['…']);
    view = element('article', [this.fold, this.text, this.footer], { className: 'assistant' });

    /** @param {import('./api.js').Chunk} chunk */
    take({ choices: [choice] = [], usage }) {
        this.reasoning += choice?.delta.reasoning_content ?? '';
        this.content += choice?.delta.content ?? '';
        if (choice?.finish_reason === 'length') this.ending = 'cut off at the token limit';
        if (usage && usage.completion_tokens > this.nTokens) {
            const ms = performance.now();
            this.nTokens = usage.completion_tokens;
            this.first ??= { ms, nTokens: this.nTokens };
            if (ms > this.first.ms)
                this.speed = (1000 * (this.nTokens - this.first.nTokens)) / (ms - this.first.ms);
        }
        if (this.isDrawn) requestAnimationFrame(() => this.isDrawn || this.draw());
        this.isDrawn = false;
    }

    draw() {
        const scroller = part('scroller');
        const isFollowing = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END_PX;
        this.isDrawn = true;
        this.fold.hidden = !this.reasoning.trim();
        this.reasoningView.textContent = this.reasoning.trim();
        showMarkdown(this.text, this.content);
        this.footer.textContent = [`${this.nTokens} tokens`, this.ending].filter(Boolean).join(' · ');
        if (this.speed > 0) part('speed').textContent = this.speed.toFixed(0);
        if (isFollowing) scroller.scrollTop = scroller.scrollHeight;
    }

    /** The buttons come last, since drawing would replace a block that has one. */
    finish() {
        this.draw();
        for (const code of this.text.querySelectorAll('pre > code'))
            code.after(copyButton('Copy code', code.textContent ?? ''));
        if (this.content.trim()) this.footer.append(copyButton('Copy answer', this.content.trim()));
    }
}

/** @type {(question: Message) => object} */
const requestFor = question => {
    const numbers = [...new FormData(settings)].filter(([, value]) => value !== '');
    const opening = system.value ? [{ role: 'system', content: system.value }] : [];
    return {
        ...Object.fromEntries(numbers.map(([name, value]) => [name, Number(value)])),
        ...(effort.value ? { reasoning_effort: effort.value } : {}),
        messages: [...opening, ...history, question],
    };
};

/** @type {(text: string, images: string[]) => Message} */
const questionOf = (text, images) => {
    /** @type {import('./api.js').Part[]} */
    const parts = images.map(url => ({ type: 'image_url', image_url: { url } }));
    return { role: 'user', content: parts.length > 0 ? [...parts, { type: 'text', text }] : text };
};

/** @type {(url: string) => void} */
const attach = url => {
    const button = element('button', [element('img', [], { src: url, alt: 'Remove this image' })], {
        type: 'button',
        title: 'Remove',
    });
    button.addEventListener('click', () => button.remove());
    part('attached').append(button);
};

/** @type {(files: Iterable<File>) => void} */
const attachFiles = files => {
    for (const file of files) {
        const reader = new FileReader();
        reader.onload = () => attach(String(reader.result));
        reader.onerror = () => showProblem(new Error(`cannot read ${file.name}`));
        reader.readAsDataURL(file);
    }
};

/** @type {(controller: AbortController?) => void} */
const setAnswering = controller => {
    answering = controller;
    part('send').hidden = Boolean(controller);
    part('stop').hidden = !controller;
};

const send = async () => {
    const text = message.value,
        images = [...part('attached').querySelectorAll('img')].map(img => img.src);
    if (answering || (!text.trim() && images.length === 0)) return;
    const question = questionOf(text, images),
        answer = new Answer(),
        conversation = history;
    const shown = images.map(src => element('img', [], { src, alt: 'Attached image' }));
    const asked = element('article', [...shown, text], { className: 'user' });
    message.value = '';
    part('attached').replaceChildren();
    part('turns').append(asked, answer.view);
    answer.view.scrollIntoView();
    showProblem(null);

    const controller = new AbortController();
    setAnswering(controller);
    try {
        await streamChat(requestFor(question), key.value, controller.signal, chunk => answer.take(chunk));
    } catch (problem) {
        answer.ending = controller.signal.aborted ? 'stopped' : 'failed';
        showProblem(controller.signal.aborted ? null : problem);
    }
    setAnswering(null);
    if (answer.nTokens > 0) {
        answer.finish();
        conversation.push(question, {
            role: 'assistant',
            content: answer.content,
            reasoning_content: answer.reasoning,
        });
        return;
    }
    /* A message that got no answer goes back to the composer, to be mended and sent again. */
    asked.remove();
    answer.view.remove();
    message.value = text + message.value;
    images.forEach(attach);
};

const showModel = async () => {
    try {
        part('model').textContent = await modelName(key.value);
        showProblem(null);
    } catch (problem) {
        showProblem(problem);
    }
};

const watchServer = async () => {
    const now = document.hidden ? null : await health().catch(() => null);
    part('running').textContent = String(now?.running ?? '–');
    part('queued').textContent = String(now?.waiting ?? '–');
    part('cache').textContent = now ? `${Math.ceil(100 - (100 * now.free_pages) / now.pages)}%` : '–';
    setTimeout(watchServer, POLL_MS);
};

composer.addEventListener('submit', event => {
    event.preventDefault();
    send();
});
message.addEventListener('keydown', event => {
    /* An input method's Enter only confirms its characters. */
    if (event.key === 'Enter' && !event.shiftKey && !event.isComposing) {
        event.preventDefault();
        send();
    }
});
message.addEventListener('paste', event =>
    attachFiles([...(event.clipboardData?.files ?? [])].filter(file => file.type.startsWith('image/'))),
);
picker.addEventListener('change', () => {
    attachFiles([...(picker.files ?? [])]);
    picker.value = '';
});
settings.addEventListener('submit', event => event.preventDefault());
key.addEventListener('change', showModel);
part('attach').addEventListener('click', () => picker.click());
part('stop').addEventListener('click', () => answering?.abort());
part('show-settings').addEventListener('click', () => showSettings(settings.hidden));
part('clear').addEventListener('click', () => {
    answering?.abort();
    history = [];
    part('turns').replaceChildren();
    showProblem(null);
    message.focus();
});

message.focus();
showModel();
watchServer();
