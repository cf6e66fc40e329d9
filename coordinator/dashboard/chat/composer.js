// The message input, with its Stop and Send buttons.

import { html } from "../view.js";
import { getDraft, setDraft } from "./conversation.js";
import { isRunning, sendDraft, stopGeneration } from "./generation.js";

let textarea = null;
const hasKeyboard = () => matchMedia("(hover: hover)").matches;

export const focusComposer = () => textarea?.focus();
// On a phone, the focus opens a keyboard that would cover the answer.
export const focusComposerOnDesktop = () => hasKeyboard() && focusComposer();

function storeTextarea(element) {
  textarea = element;
  focusComposerOnDesktop();
}

function stopAndFocus() {
  stopGeneration();
  focusComposer();
}

export function Composer({ model }) {
  const submitMessage = (event) => {
    event.preventDefault();
    sendDraft(model);
    focusComposerOnDesktop();
  };
  // A phone's keyboard has no Shift+Enter, so on a phone Enter inserts a newline.
  const sendOnEnter = (event) => event.key === "Enter" && !event.shiftKey && !event.isComposing && hasKeyboard() && submitMessage(event);
  // The style sheet sizes the input to an invisible copy of `data-text`.
  return html`
    <form id="composer" onSubmit=${submitMessage}>
      <div class="input" data-text=${getDraft()}>
        <textarea aria-label="Message" placeholder="Ask something" ref=${storeTextarea} value=${getDraft()}
          onInput=${(event) => setDraft(event.target.value)} onKeyDown=${sendOnEnter} />
      </div>
      <div class="row">
        <span class="muted hint">Enter sends, and Shift+Enter makes a new line.</span>
        <button type="button" class="push" disabled=${!isRunning()} onClick=${stopAndFocus}>Stop</button>
        <button class="primary" disabled=${isRunning() || !model}>Send</button>
      </div>
    </form>`;
}
