// The forms that take an API key or the admin key.

import { getKey, setKey } from "./api.js";
import { isAdmin, refreshState, state } from "./state.js";
import { html, scheduleRender } from "./view.js";

let failedAttemptCount = 0;

// `isAccepted` returns whether the submitted key has granted the required access.
export function KeyForm({ label, isAccepted, autofocus }) {
  async function submitKey(event) {
    event.preventDefault();
    const [input, previousKey] = [event.target.elements.key, getKey()];
    setKey(input.value);
    await refreshState();
    failedAttemptCount = isAccepted() ? 0 : failedAttemptCount + 1;
    if (failedAttemptCount) {
      input.select();
      setKey(previousKey); // a wrong admin key must not replace a valid API key
      await refreshState();
    }
    scheduleRender();
  }
  const focusInput = (input) => void (autofocus && document.activeElement === document.body && input?.focus());
  return html`
    <form class="key-form" onSubmit=${submitKey}>
      <label>${label}<input name="key" type="password" autocomplete="current-password" required ref=${focusInput} /></label>
      <button class="primary">Unlock</button>
    </form>
    ${failedAttemptCount > 0 && html`<p class="problem" role="alert">That is not this cluster's key${failedAttemptCount > 1 && ` (try ${failedAttemptCount})`}.</p>`}`;
}

export const LockedPage = () => html`
  <main id="locked" class="card stack">
    <h2>This cluster needs a key</h2>
    <p>
      On a terminal, <code>localai-coordinator serve</code> prints a link that opens this page unlocked. The keys are also in the
      files <code>admin-key</code> and <code>api-key</code> in the coordinator's data directory, unless they were given as settings.
    </p>
    ${getKey() && !failedAttemptCount && html`<p class="problem">The key that this tab had no longer works.</p>`}
    <${KeyForm} label="API key or admin key" isAccepted=${() => state.connection === "live"} autofocus />
  </main>`;

export const AdminKeyForm = () => html`
  <p class="muted">The admin key is in the file <code>admin-key</code> in the coordinator's data directory, and in the link that <code>serve</code> prints.</p>
  <${KeyForm} label="Admin key" isAccepted=${isAdmin} />`;
