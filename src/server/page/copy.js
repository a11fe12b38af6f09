/* Buttons that put text on the clipboard. */
import { element } from './markdown.js';

const FEEDBACK_MS = 1500;

/** A page that another machine serves without TLS has no navigator.clipboard, but may still use the copy command.
 * @type {(text: string) => Promise<void>} */
const copy = async text => {
    if (navigator.clipboard) return navigator.clipboard.writeText(text);
    const focused = document.activeElement,
        source = element('textarea', [], { value: text, readOnly: true, className: 'unseen' });
    document.body.append(source);
    source.select();
    const isCopied = document.execCommand('copy');
    source.remove();
    if (focused instanceof HTMLElement) focused.focus();
    if (!isCopied) throw new Error('the browser refused to copy');
};

/** The style sheet shows the button's word, so that it is never part of a selection.
 * @type {(label: string, text: string) => HTMLButtonElement} */
export const copyButton = (label, text) => {
    const button = element('button', [], {
        type: 'button',
        className: 'copy',
        ariaLabel: label,
        title: label,
    });
    button.dataset.word = 'Copy';
    button.addEventListener('click', async () => {
        button.dataset.word = await copy(text).then(
            () => 'Copied',
            () => 'Not copied',
        );
        setTimeout(() => {
            button.dataset.word = 'Copy';
        }, FEEDBACK_MS);
    });
    return button;
};
