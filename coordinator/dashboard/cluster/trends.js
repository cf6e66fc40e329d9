// The charts of the last two minutes, with one sample per second.

import { html } from "../view.js";

const SAMPLE_COUNT = 120;

function TrendChart({ title, values, current, note, format = String }) {
  const peak = Math.max(...values, 0);
  const points = values.map((value, index) => `${SAMPLE_COUNT - values.length + index + 1},${(40 - (38 * value) / (peak || 1)).toFixed(1)}`);
  return html`
    <div class="card trend">
      <h2 class="line">${title}</h2>
      <p class="row"><b>${current === undefined || current === null ? "–" : format(current)}</b><span class="muted line">${note}</span>
        <span class="muted push line">${peak > 0 && `peak ${format(peak)}`}</span></p>
      <svg viewBox="0 0 ${SAMPLE_COUNT} 42" preserveAspectRatio="none" aria-hidden="true">
        <path d="M0,40 L${SAMPLE_COUNT - values.length},40 ${points.join(" ")} L${SAMPLE_COUNT + 1},40" />
      </svg>
    </div>`;
}

export function TrendCharts({ cluster }) {
  const [tokenRates, firstTokenLatencies, queueLengths] = ["tokens_per_second", "first_token_seconds", "queue"].map((key) => cluster.history.map((sample) => sample[key] ?? 0));
  // A non-streamed response is counted only when it ends, so between streams the chart shows the last response's rate.
  const isStreaming = tokenRates.at(-1) > 0 && cluster.deployments.some((each) => each.active_requests);
  const latestRate = cluster.latest_tokens_per_second;
  const formatRate = (value) => String(Number(value.toFixed(1)));
  return html`
    <section id="trends" aria-label="The last two minutes">
      <${TrendChart} title="Tokens/s" values=${tokenRates} current=${isStreaming ? tokenRates.at(-1) : latestRate} note=${isStreaming ? "now" : latestRate && "last answer"} format=${formatRate} />
      <${TrendChart} title="First token" values=${firstTokenLatencies} current=${firstTokenLatencies.findLast(Boolean)} format=${(seconds) => `${seconds.toFixed(2)} s`} />
      <${TrendChart} title="Waiting" values=${queueLengths} current=${cluster.queue} />
    </section>`;
}
