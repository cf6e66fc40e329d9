// The card that lists the keys with their usage, and the forms that add and revoke one.

import { describeError, fetchJson } from "../api.js";
import { formatCount, joinDetails } from "../format.js";
import { ElidedName, splitNames } from "../names.js";
import { refreshState, state } from "../state.js";
import { Component } from "../vendor/preact.js";
import { createStableSorter, html, scheduleRender } from "../view.js";
import { Card, CommandBox, MessageText } from "../widgets.js";
import { closeDialog, openDialog } from "./dialog.js";

const ACTION_TIMEOUT_SECONDS = 60;
const SEARCH_THRESHOLD = 6;
const MAX_ROWS = 50;
const compactNumber = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const dateTime = new Intl.DateTimeFormat("en", { dateStyle: "medium", timeStyle: "short", hourCycle: "h23" });
const sortKeys = createStableSorter((key) => key.name);
let filter = "";

// A form that posts a key's name. The response is in `state.result`.
class KeyActionForm extends Component {
  state = { result: null, error: null, isBusy: false };

  async postName(path, name) {
    this.setState({ error: null, isBusy: true });
    const outcome = await fetchJson(path, { body: { name } }, ACTION_TIMEOUT_SECONDS).then((result) => ({ result }), (error) => ({ error: describeError(error) }));
    this.setState({ ...outcome, isBusy: false });
    refreshState();
  }

  renderError = () => this.state.error && html`<div class="problem" role="alert"><${MessageText} text=${this.state.error} /></div>`;
}

// The secret exists only in this component's state, so it is gone once the dialog closes.
class AddKeyForm extends KeyActionForm {
  addKey = (event) => {
    event.preventDefault();
    this.postName("api/admin/keys", event.target.elements.name.value);
  };

  render(_, { result, isBusy }) {
    if (result) {
      return html`
        <p role="status">This is the key for <b>${result.name}</b>. Copy it now: only its hash is stored, so it cannot be shown again.</p>
        <${CommandBox} text=${result.key} />
        ${result.is_first && html`<p class="problem">From now on every client needs a key, even on the coordinator's machine.</p>`}`;
    }
    return html`
      <form class="key-form" onSubmit=${this.addKey}>
        <label>Whose key is it?<input name="name" required maxlength="64" placeholder="guest" autocomplete="off" autocapitalize="off" spellcheck=${false} /></label>
        <button class="primary" disabled=${isBusy}>Add</button>
      </form>
      ${state.keys?.requires_key === false && html`<p class="problem">Clients need no key now. After you add one, every client needs a key, even if you revoke this one.</p>`}
      ${this.renderError()}`;
  }
}

class RevokeKeyForm extends KeyActionForm {
  componentDidUpdate() {
    if (this.state.result) closeDialog();
  }

  render({ name }, { isBusy }) {
    return html`
      <p>The key <b>${name}</b> stops working at once, and its running requests end. This cannot be undone.</p>
      <div class="row"><button class="danger push" disabled=${isBusy} onClick=${() => this.postName("api/admin/keys/revoke", name)}>Revoke</button></div>
      ${this.renderError()}`;
  }
}

function KeyRow({ entry: { name, created_at: createdAt, usage }, nameParts }) {
  const [promptCount, cachedCount, outputCount] = [usage.prompt_tokens, usage.cached_tokens, usage.output_tokens].map(compactNumber.format);
  const isRevocable = createdAt !== null;
  return html`
    <article class="key item">
      <h3 title=${name}><${ElidedName} parts=${nameParts} /></h3>
      ${isRevocable
        ? html`<button class="quiet" aria-label="Revoke ${name}" onClick=${() => openDialog("Revoke a key", RevokeKeyForm, { name })}>Revoke</button>`
        : html`<span class="muted" title="Change it in the coordinator's settings or data directory, and restart the coordinator.">not revocable</span>`}
      <p class="line muted">${joinDetails(formatCount(usage.requests, "request"), usage.last_used_at && `last ${dateTime.format(1000 * usage.last_used_at)}`)}</p>
      <p class="line muted">Tokens: ${promptCount} prompt, ${cachedCount} cached, ${outputCount} output</p>
    </article>`;
}

function updateFilter(event) {
  filter = event.target.value;
  scheduleRender();
}

export function KeyList() {
  if (!state.keys) return null;
  const { keys, requires_key: requiresKey } = state.keys;
  const isSearchable = keys.length > SEARCH_THRESHOLD;
  const matches = sortKeys(keys).filter(({ name }) => !isSearchable || name.toLowerCase().includes(filter.trim().toLowerCase()));
  const visibleKeys = matches.slice(0, MAX_ROWS);
  const partsByName = splitNames(visibleKeys.map(({ name }) => name));
  return html`
    <${Card} id="keys" title="Keys" action=${html`<button onClick=${() => openDialog("Add a key", AddKeyForm)}>Add a key</button>`}>
      ${isSearchable && html`<input type="search" aria-label="Find a key" placeholder="Find among ${keys.length.toLocaleString("en")}" value=${filter} onInput=${updateFilter} />`}
      <div class=${isSearchable ? "long" : ""}>
        ${visibleKeys.map((entry) => html`<${KeyRow} key=${entry.name} entry=${entry} nameParts=${partsByName.get(entry.name)} />`)}
        ${matches.length > MAX_ROWS && html`<p class="muted">Search to find the other ${formatCount(matches.length - MAX_ROWS, "key")}.</p>`}
      </div>
      ${!requiresKey && html`<p class="muted">Clients on the coordinator's machine need no key.</p>`}
    <//>`;
}
