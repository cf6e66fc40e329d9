// The Hugging Face token for gated and private repos. It is kept in memory only, and every input shows the same one.

import { html, scheduleRender } from "../view.js";

let hubToken = "";

// Return the body of a request about `source`, with the token as it is now.
export const buildSourceBody = (source) => ({ source, hf_token: hubToken.trim() || undefined });

function updateToken(event) {
  hubToken = event.target.value;
  scheduleRender();
}

export const HubTokenInput = () => html`
  <details class="muted">
    <summary>It is gated or private</summary>
    <div class="key-form"><label>Hugging Face token<input type="password" autocomplete="off" value=${hubToken} onInput=${updateToken} /></label></div>
  </details>`;
