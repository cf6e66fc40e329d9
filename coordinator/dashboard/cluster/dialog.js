// The modal dialog for actions that need the admin key. It asks for that key if the page lacks it.

import { AdminKeyForm } from "../key_form.js";
import { isAdmin } from "../state.js";
import { html, scheduleRender } from "../view.js";

let activeDialog = null;

export function openDialog(title, Content, props = {}) {
  activeDialog = { title, Content, props };
  scheduleRender();
}

export function closeDialog() {
  activeDialog = null;
  scheduleRender();
}

const showModal = (dialog) => void dialog?.showModal();

export const Dialog = () => activeDialog && html`
  <dialog class="card" ref=${showModal} onClose=${closeDialog} aria-label=${activeDialog.title}>
    <div class="stack">
      ${isAdmin() ? html`<${activeDialog.Content} ...${activeDialog.props} />` : html`<p>This needs the admin key.</p><${AdminKeyForm} />`}
    </div>
    <div class="row title"><h3>${activeDialog.title}</h3><button class="quiet" onClick=${closeDialog}>Close</button></div>
  </dialog>`;
