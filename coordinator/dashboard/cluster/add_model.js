// The form that lists a Hugging Face repo's quantisations with their fit estimates, and downloads one.

import { fetchJson, describeError } from "../api.js";
import { formatCount, joinDetails, formatTokenRate, formatBytes } from "../format.js";
import { refreshState, state } from "../state.js";
import { Component } from "../vendor/preact.js";
import { html } from "../view.js";
import { openDialog } from "./dialog.js";
import { DownloadRow, listAddedModels, listDownloads } from "./downloads.js";
import { HubTokenInput, buildSourceBody } from "./hub_token.js";
import { RemovalForm } from "./remove_model.js";

const HUB_TIMEOUT_SECONDS = 120;

function describeFit(fit) {
  if (!fit) return "Whether it fits is known once it is downloaded.";
  if (!fit.fits) return `Does not fit. ${fit.reason ?? ""}`;
  const context = fit.context_size && `${formatCount(fit.context_size, "token")} of context`;
  return joinDetails(`Fits on ${formatCount(fit.nodes.length, "node")}`, fit.tokens_per_second && `about ${formatTokenRate(fit.tokens_per_second)}`, context);
}

function QuantisationRow({ model, diskFreeBytes, onAdd }) {
  const name = model.quantisation ?? model.name;
  const download = state.downloads.findLast(({ source }) => source === model.source);
  const isRunning = download?.state === "running";
  const lacksDisk = !model.is_downloaded && model.size_bytes > diskFreeBytes;
  const label = isRunning ? "Adding" : download && listAddedModels(download).length ? "Added" : "Add";
  return html`
    <article class="item quantisation">
      <div>
        <h3 title=${model.name}>${name} <span class="muted">${joinDetails(formatBytes(model.size_bytes), model.is_default && "the usual choice", model.is_downloaded && "downloaded")}</span></h3>
        <p class="muted ${model.fit?.fits ? "good" : ""}">${describeFit(model.fit)}</p>
        ${lacksDisk && html`<p class="problem">The coordinator's disk has only ${formatBytes(diskFreeBytes)} free.</p>`}
      </div>
      <button class="fixed" aria-label="Add ${name}" disabled=${isRunning} onClick=${onAdd}>${label}</button>
    </article>`;
}

const UnusedFiles = () => html`
  <p class="row muted">
    ${formatBytes(state.unusedBytes)} of downloaded files belong to no model.
    <button class="quiet" onClick=${() => openDialog("Delete unused files", RemovalForm, { selection: { unused: true } })}>Show them</button>
  </p>`;

export class AddModelForm extends Component {
  state = { repo: null, error: null, isFetching: false };

  async postAdminRequest(path, body) {
    this.setState({ error: null });
    try {
      return await fetchJson(`api/admin/${path}`, { body }, HUB_TIMEOUT_SECONDS);
    } catch (error) {
      this.setState({ error: describeError(error) });
    } finally {
      refreshState();
    }
  }

  fetchRepo = async (event) => {
    event.preventDefault();
    const body = buildSourceBody(event.target.elements.source.value);
    this.setState({ repo: null, isFetching: true });
    this.setState({ repo: await this.postAdminRequest("repo", body), isFetching: false });
  };

  render(_, { repo, error, isFetching }) {
    const createAddHandler = (source) => () => this.postAdminRequest("downloads", buildSourceBody(source));
    const downloads = listDownloads();
    return html`
      <form class="stack" onSubmit=${this.fetchRepo}>
        <div class="key-form">
          <label>A repo on Hugging Face<input name="source" required placeholder="unsloth/Qwen3-30B-A3B-GGUF" autocapitalize="off" spellcheck=${false} /></label>
          <button class="primary" disabled=${isFetching}>${isFetching ? "Looking…" : "Look"}</button>
        </div>
        <${HubTokenInput} />
      </form>
      ${error && html`<p class="problem" role="alert">${error}</p>`}
      ${repo && html`
        <div class="choices">${repo.models.map((model) => html`<${QuantisationRow} key=${model.source} model=${model} diskFreeBytes=${repo.disk_free_bytes} onAdd=${createAddHandler(model.source)} />`)}</div>
        ${repo.notes.map((note) => html`<p class="muted">${note}</p>`)}`}
      ${downloads.length > 0 && html`
        <h2>Downloads</h2>
        <div>${downloads.toReversed().map((download) => html`<${DownloadRow} key=${download.id} download=${download} />`)}</div>
        <p class="muted">A download goes on when this page is closed.</p>`}
      ${state.unusedBytes > 0 && html`<${UnusedFiles} />`}`;
  }
}
