/* The Markdown that models write, as DOM nodes. Text only ever becomes text nodes, so it cannot become
 * markup. Images are shown as links, since fetching one would tell its host what the model wrote. */

const FENCE = /^ {0,3}(`{3,}(?=[^`]*$)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^ {0,3}(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;
const MAX_DEPTH = 16;

/* Each span's length is bounded, so that a line of unmatched marks does not take quadratic time. */
const SPAN = new RegExp(
    [
        /\\(?<escaped>[!-/:-@[-`{-~])/,
        /(?<ticks>`{1,3})(?<code>[^`].{0,1000}?)\k<ticks>/,
        /\*\*(?<strong>\S(?:.{0,1000}?\S)??)\*\*(?!\*)/,
        /\*(?<em>[^\s*](?:[^*\n]{0,1000}[^\s*])?)\*/,
        /\b_(?<underlined>[^\s_](?:[^_\n]{0,1000}[^\s_])?)_\b/,
        /~~(?<del>.{1,1000}?)~~/,
        /!?\[(?<label>[^\]\n]{1,1000})\]\((?<address>(?:https?:\/\/|mailto:)[^\s)]{1,2000})\)/,
    ]
        .map(pattern => pattern.source)
        .join('|'),
    'g',
);

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {(Node|string)[]} children
 * @param {Partial<HTMLElementTagNameMap[Tag]>} properties
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function element(tag, children = [], properties = {}) {
    const made = Object.assign(document.createElement(tag), properties);
    for (const child of children) made.append(child);
    return made;
}

/** @type {(parts: Record<string, string>) => Node|string} */
const spanOf = ({ escaped, code, strong, em, underlined, del, label, address }) => {
    if (code) return element('code', [code]);
    if (label) return element('a', [label], { href: address, target: '_blank', rel: 'noopener noreferrer' });
    return (
        escaped ?? element(strong ? 'strong' : del ? 'del' : 'em', spans(strong ?? del ?? em ?? underlined))
    );
};

/** @type {(text: string) => (Node|string)[]} */
const spans = text => {
    const nodes = [];
    let end = 0;
    for (const match of text.matchAll(SPAN)) {
        nodes.push(text.slice(end, match.index), spanOf(match.groups ?? {}));
        end = (match.index ?? 0) + match[0].length;
    }
    return [...nodes, text.slice(end)];
};

/** Takes the leading lines that pass from the stack, whose next line is its last.
 * @type {(stack: string[], test: (line: string) => unknown) => string[]} */
const takeWhile = (stack, test) => {
    const taken = [];
    while (stack.length > 0 && test(stack[stack.length - 1])) taken.push(stack.pop() ?? '');
    return taken;
};

/** @type {(line: string, tag: 'th'|'td') => Node} */
const tableRow = (line, tag) => {
    const cells = line
        .trim()
        .replace(/^\||\|$/g, '')
        .split(/(?<!\\)\|/);
    return element(
        'tr',
        cells.map(cell => element(tag, spans(cell.trim()))),
    );
};

/** @type {(stack: string[], depth: number) => Node} */
const list = (stack, depth) => {
    const nextMarker = () => ITEM.exec(stack.at(-1) ?? '');
    const start = nextMarker()?.[1];
    const made = start ? element('ol', [], { start: Number(start) }) : element('ul');
    for (let marker = nextMarker(); marker && !marker[1] === !start; marker = nextMarker()) {
        const indent = new RegExp(`^ {0,${marker[0].length}}`);
        const own = ' '.repeat(marker[0].search(/\S/) + 2);
        const first = stack.pop()?.slice(marker[0].length) ?? '';
        const rest = takeWhile(stack, line => line.startsWith(own) || !line.trim());
        made.append(element('li', blocks([first, ...rest.map(line => line.replace(indent, ''))], depth + 1)));
    }
    return made;
};

/** @type {(stack: string[], depth: number) => Node} */
const block = (stack, depth) => {
    const mayNest = depth < MAX_DEPTH;
    const line = stack[stack.length - 1];
    if (mayNest && QUOTE.test(line)) {
        const quoted = takeWhile(stack, next => QUOTE.test(next));
        return element(
            'blockquote',
            blocks(
                quoted.map(next => next.replace(QUOTE, '')),
                depth + 1,
            ),
        );
    }
    if (mayNest && ITEM.test(line) && !RULE.test(line)) return list(stack, depth);

    stack.pop();
    const fence = FENCE.exec(line)?.[1],
        heading = HEADING.exec(line);
    if (fence) {
        const code = takeWhile(stack, next => !FENCE.exec(next)?.[1].startsWith(fence));
        stack.pop();
        return element('pre', [element('code', [code.join('\n')])]);
    }
    if (heading) return element(heading[1].length > 2 ? 'h4' : 'h3', spans(heading[2]));
    if (RULE.test(line)) return element('hr');
    if (line.includes('|') && TABLE_RULE.test(stack.at(-1) ?? '')) {
        const rows = takeWhile(stack, next => next.includes('|')).slice(1);
        return element('table', [tableRow(line, 'th'), ...rows.map(row => tableRow(row, 'td'))]);
    }
    const starts = [FENCE, HEADING, RULE, QUOTE, ITEM, /^\s*(\||$)/];
    const rest = takeWhile(stack, next => !starts.some(start => start.test(next)));
    return element('p', spans([line, ...rest].join('\n')));
};

/** @type {(lines: string[], depth: number) => Node[]} */
const blocks = (lines, depth) => {
    const stack = lines.reverse(),
        nodes = [];
    for (;;) {
        takeWhile(stack, line => !line.trim());
        if (stack.length === 0) return nodes;
        nodes.push(block(stack, depth));
    }
};

/** Text may stop anywhere, as it does while it streams. Unchanged blocks are kept, and so is a selection
 * in them.
 * @type {(container: Element, text: string) => void} */
export const showMarkdown = (container, text) => {
    const nodes = blocks(text.split(/\r?\n/), 0),
        shown = [...container.childNodes];
    const nKept = nodes.findIndex((node, i) => !node.isEqualNode(shown[i] ?? null));
    const first = nKept < 0 ? nodes.length : nKept;
    for (const node of shown.slice(first)) node.remove();
    for (const node of nodes.slice(first)) container.append(node);
};
