// A download's progress, its files on disk, and the actions that cancel, resume or delete it.

import { describeError, fetchJson } from "../api.js";
import { formatBytes, joinDetails } from "../format.js";
import { refreshState, state } from "../state.js";
import { Component } from "../vendor/preact.js";
import { html } from "../view.js";
import { Card, MessageText, StackedBar } from "../widgets.js";
import { buildSourceBody } from "./hub_token.js";

const ACTION_TIMEOUT_SECONDS = 60;

const postDownloadRequest = (path, body = {}) => fetchJson(`api/admin/downloads${path}`, { body }, ACTION_TIMEOUT_SECONDS);
const sumField = (files, field) => files.reduce((sum, file) => sum + file[field], 0);

export const hasProblem = (download) => download.state === "failed" || download.stalled;

// Return the names of the models that `download` added and that the cluster still has.
export const listAddedModels = (download) => download.models.filter((name) => state.cluster.models.some((model) => model.name === name));

// Return the downloads that are running, have failed, or still have a file or a model.
export const listDownloads = () => state.downloads.filter((download) => ["running", "failed"].includes(download.state) || download.files.length || listAddedModels(download).length);

export const DownloadFiles = ({ download }) => download.files.length > 0 && html`
  <ul class="files muted">
    ${download.files.map((file) => html`<li>${formatBytes(file.size_bytes)} of ${formatBytes(file.total_bytes)} in <code>${file.path}</code></li>`)}
  </ul>`;

export class DownloadActions extends Component {
  state = { error: null, isBusy: false, isConfirming: false };

  async runAction(sendRequests) {
    this.setState({ error: null, isBusy: true, isConfirming: false });
    const error = await sendRequests(this.props.download).then(() => null, describeError);
    await refreshState();
    this.setState({ error, isBusy: false });
  }

  cancelDownload = () => this.runAction(({ id }) => postDownloadRequest(`/${id}/cancel`));
  deleteDownload = () => this.runAction(({ id }) => postDownloadRequest(`/${id}/remove`));
  resumeDownload = () => this.runAction(async ({ id, source, stalled }) => {
    if (stalled) await postDownloadRequest(`/${id}/cancel`); // so that it gets a new connection
    await postDownloadRequest("", buildSourceBody(source));
  });

  render({ download }, { error, isBusy, isConfirming }) {
    const renderButton = (label, onClick, style = "") => html`<button class="fixed ${style}" aria-label="${label} ${download.source}" disabled=${isBusy} onClick=${onClick}>${label}</button>`;
    const receivedBytes = sumField(download.files, "size_bytes");
    const isTransferring = download.state === "running" && !download.stalled;
    const createConfirmHandler = (value) => () => this.setState({ isConfirming: value });
    return html`
      <div class="row">
        ${isTransferring ? renderButton("Cancel", this.cancelDownload) : html`
          ${renderButton("Resume", this.resumeDownload)}
          ${isConfirming ? renderButton("Keep", createConfirmHandler(false)) : renderButton("Delete", receivedBytes ? createConfirmHandler(true) : this.deleteDownload)}
          ${isConfirming && html`<button class="danger" onClick=${this.deleteDownload}>Delete ${formatBytes(receivedBytes)}</button>`}`}
      </div>
      ${error && html`<p class="problem" role="alert">${error}</p>`}`;
  }
}

function describeDownload(download) {
  const { state: phase, stage, progress, total_bytes: totalBytes, stalled } = download;
  if (phase === "done") return `Added as ${listAddedModels(download).join(", ")}.`;
  if (phase !== "running") return download.error ?? "Cancelled. What has arrived is kept.";
  return joinDetails(stalled && "Stalled", stage || "Starting", totalBytes ? `${formatBytes(progress * totalBytes)} of ${formatBytes(totalBytes)}` : `${Math.round(100 * progress)}%`);
}

export function DownloadRow({ download }) {
  const { source, state: phase, progress, files } = download;
  const fraction = { running: progress, done: 1 }[phase] ?? sumField(files, "size_bytes") / sumField(files, "total_bytes");
  return html`
    <article class="item download">
      <div class="stack">
        <h3>${source}</h3>
        <${StackedBar} parts=${[{ amount: fraction, colour: hasProblem(download) ? "var(--warn)" : "var(--accent)" }]} total=${1} />
        ${phase !== "done" && html`<${DownloadActions} download=${download} />`}
        <div class=${hasProblem(download) ? "problem" : "muted"}><${MessageText} text=${describeDownload(download)} /></div>
        ${phase !== "running" && html`<${DownloadFiles} download=${download} />`}
      </div>
    </article>`;
}

// The card of the running and the cancelled downloads. One that has a problem is an alarm instead.
export function DownloadList() {
  const downloads = listDownloads().filter((download) => download.state !== "done" && !hasProblem(download));
  return downloads.length > 0 && html`
    <${Card} id="downloads" title="Downloads">${downloads.map((download) => html`<${DownloadRow} key=${download.source} download=${download} />`)}<//>`;
}
