// The card of the running and the recent requests. Its height changes with the traffic, so no button may be below it.

import { formatClockTime, formatDuration, joinDetails } from "../format.js";
import { ElidedName, splitNames } from "../names.js";
import { isRestricted, state } from "../state.js";
import { html } from "../view.js";
import { Card, StackedBar } from "../widgets.js";

const MAX_QUEUED_ROWS = 20;
const COLUMNS = ["Prompt", "Cached", "Output", "Queue", "Prefill", "Decode"];
const TONE_BY_PHASE = { queued: "warn", loading: "warn", prefill: "active", decode: "active" };
const TONE_BY_OUTCOME = { ok: "good", cancelled: "" };

const isQueued = ({ phase }) => phase === "queued" || phase === "loading";

function formatPhaseTime(seconds) {
  if (seconds < 1) return `${Math.round(1000 * seconds)} ms`;
  return seconds < 100 ? `${seconds.toFixed(1)} s` : `${Math.round(seconds / 60)} min`;
}

// Return the text of each of `COLUMNS`, or a false value where there is no figure yet.
function listFigures(request) {
  const tokenCounts = [request.prompt_tokens, request.cached_tokens, request.output_tokens];
  return [
    ...tokenCounts.map((count) => tokenCounts.some(Boolean) && count.toLocaleString("en")),
    formatPhaseTime(request.queue_seconds),
    ...[request.prefill_seconds, request.decode_seconds].map((seconds) => seconds > 0 && formatPhaseTime(seconds)),
  ];
}

function PrefillProgress({ request }) {
  const fraction = request.prefilled_tokens / Math.max(1, request.prompt_tokens);
  const secondsLeft = request.predicted_seconds_left;
  return html`
    <td class="progress">
      <${StackedBar} parts=${[{ amount: fraction, colour: "var(--accent)" }]} total=${1} />
      <span class="muted">${Math.floor(100 * fraction)}%${secondsLeft > 0 && `, about ${formatDuration(secondsLeft)} left`}</span>
    </td>`;
}

function RequestRow({ request, modelParts, keyParts }) {
  const { phase, outcome } = request;
  const tone = outcome ? (TONE_BY_OUTCOME[outcome] ?? "bad") : TONE_BY_PHASE[phase];
  return html`
    <tr class="request">
      <th scope="row">
        <b title=${request.model}><${ElidedName} parts=${modelParts} /></b>
        <p class="row muted">
          <time>${formatClockTime(request.started_at)}</time>
          <span class="key-name" title=${request.key}><${ElidedName} parts=${keyParts} /></span>
          <span class="pill line ${tone}" title=${outcome}>${outcome ?? phase}</span>
        </p>
      </th>
      ${listFigures(request).map((text) => html`<td>${text || "–"}</td>`)}
      ${request.prefilled_tokens !== null && html`<${PrefillProgress} request=${request} />`}
    </tr>`;
}

export function RequestList() {
  const { running = [], recent = [] } = state.requests ?? {};
  const [active, queued] = [running.filter((request) => !isQueued(request)), running.filter(isQueued)];
  const omittedCount = queued.length - MAX_QUEUED_ROWS;
  const [partsByModel, partsByKey] = ["model", "key"].map((field) => splitNames([...running, ...recent].map((request) => request[field])));
  const renderRow = (request) => html`<${RequestRow} key=${request.id} request=${request} modelParts=${partsByModel.get(request.model)} keyParts=${partsByKey.get(request.key)} />`;
  const summary = joinDetails(active.length && `${active.length} running`, queued.length && `${queued.length} waiting`);
  return html`
    <${Card} id="requests" title=${isRestricted() ? "This key's requests" : "Requests"} action=${html`<span class="muted line">${summary}</span>`}>
      <div class="scroller" tabindex="0" role="group" aria-label="Running and recent requests">
        ${running.length + recent.length > 0 ? html`
          <table>
            <thead><tr class="muted"><td />${COLUMNS.map((name) => html`<th scope="col">${name}</th>`)}</tr></thead>
            <tbody>
              ${[...active, ...queued.slice(0, MAX_QUEUED_ROWS)].map(renderRow)}
              ${omittedCount > 0 && html`<tr><td class="omitted muted">${omittedCount} more waiting</td></tr>`}
              ${recent.map(renderRow)}
            </tbody>
          </table>` : state.requests && html`<p class="muted">There is no recent request.</p>`}
      </div>
    <//>`;
}
