// The cluster page. Rows with buttons have fixed heights and their own column, so that transient cards never move them.

import { formatClockTime } from "../format.js";
import { AdminKeyForm } from "../key_form.js";
import { buildCommand, isRestricted, state } from "../state.js";
import { html } from "../view.js";
import { Card, CommandBox } from "../widgets.js";
import { DeploymentList } from "./deployments.js";
import { Dialog } from "./dialog.js";
import { DownloadList } from "./downloads.js";
import { KeyList } from "./keys.js";
import { NetworkMap } from "./network_map.js";
import { registerNodes } from "./node_badge.js";
import { ModelList } from "./models.js";
import { NodeList } from "./nodes.js";
import { ProblemList } from "./problems.js";
import { RequestList } from "./requests.js";
import { TrendCharts } from "./trends.js";

const JoinCard = ({ cluster }) => html`
  <${Card} id="join" title="Add a machine">
    <div class="stack">
      ${state.joinCommand ? html`
        <p class="muted">Install localai-cluster on it, and run this there. Whoever has this token can run code on every node.</p>
        <${CommandBox} text=${state.joinCommand} />` : isRestricted() ? html`
        <p class="muted">That needs the admin key, as do the log and the list of keys. This page has an API key.</p>
        <${AdminKeyForm} />` : html`
        <p class="muted">Run this on ${cluster.coordinator.name}, as ${cluster.coordinator.commands.account}. It prints the token.</p>
        <${CommandBox} text=${buildCommand("token")} />
        <p class="muted">Then give that to <code>localai-worker start --token</code> on the new machine. With the admin key, this page shows the whole command.</p>
        <${AdminKeyForm} />`}
    </div>
  <//>`;

const EventLog = ({ events }) => html`
  <${Card} id="events" title="Events">
    <ol tabindex="0" aria-label="Recent events">
      ${events.toReversed().map(({ time, level, text }) => html`
        <li key=${time + text}><time>${formatClockTime(time)}</time><span class=${level === "info" ? "" : "severe"}>${text}</span></li>`)}
    </ol>
  <//>`;

export function ClusterPage({ cluster, isStale }) {
  registerNodes(cluster);
  return html`
    <main id="cluster" class=${isStale ? "stale" : ""}>
      <${TrendCharts} cluster=${cluster} />
      <div id="activity" class="column">
        <${ProblemList} cluster=${cluster} />
        <${DownloadList} />
        <${DeploymentList} cluster=${cluster} />
        <${RequestList} />
        <${NetworkMap} cluster=${cluster} />
        ${!isRestricted() && html`<${EventLog} events=${cluster.events} />`}
      </div>
      <div class="column">
        <${ModelList} cluster=${cluster} />
        <${NodeList} cluster=${cluster} />
        <${JoinCard} cluster=${cluster} />
        <${KeyList} />
      </div>
      <${Dialog} />
    </main>`;
}
