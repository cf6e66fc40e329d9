// The card that lists the nodes and the memory of their devices.

import { joinDetails, formatMilliseconds, formatBytes } from "../format.js";
import { isAdmin } from "../state.js";
import { html, createStableSorter } from "../view.js";
import { StackedBar, Card, StateBadge } from "../widgets.js";
import { postAction } from "./actions.js";
import { closeDialog, openDialog } from "./dialog.js";
import { NodeName, getNodeColour, hasDeparted } from "./node_badge.js";

const sortNodes = createStableSorter((node) => node.id);

function DeviceRow({ node, device }) {
  const { name, description, claims: reservations, limit_bytes: limitBytes, available_bytes: availableBytes } = device;
  const reservedBytes = reservations.reduce((sum, reservation) => sum + reservation.bytes, 0);
  const parts = reservations.map((reservation) => ({ amount: reservation.bytes, colour: getNodeColour(node.id), label: `${reservation.model ?? "Being unloaded"}: ${formatBytes(reservation.bytes)}` }));
  parts.push({ amount: hasDeparted(node) ? 0 : limitBytes - reservedBytes - availableBytes, colour: "var(--faint)", label: "Other programs" });
  const memoryText = hasDeparted(node) ? formatBytes(limitBytes) : html`<span class="wide">${reservedBytes > 0 && `${formatBytes(reservedBytes)} in models · `}</span>${formatBytes(availableBytes)} free of ${formatBytes(limitBytes)}`;
  return html`
    <div class="device">
      <p class="row muted"><span class="line" title=${description}>${name} · ${description}</span><span class="push">${memoryText}</span></p>
      <${StackedBar} parts=${parts} total=${limitBytes} />
    </div>`;
}

const forgetNode = (node) => postAction("api/admin/nodes/forget", { node: node.id });
const ForgetButton = ({ node }) => html`<button class="primary" onClick=${() => forgetNode(node).then(closeDialog)}>Forget ${node.name}</button>`;

function NodeRow({ node, cluster }) {
  const { id } = cluster.coordinator;
  const link = cluster.links.find(({ between }) => between.includes(id) && between.includes(node.id));
  const linkText = node.id === id ? "this machine" : joinDetails(node.rtt_ms !== null && formatMilliseconds(node.rtt_ms), link && `${link.mbit_per_second.toLocaleString("en")} Mbit/s`, node.lane !== "direct" && node.lane);
  const onClick = () => (isAdmin() ? forgetNode(node) : openDialog("Forget a node", ForgetButton, { node }));
  return html`
    <article class="node">
      <div class="row">
        <${NodeName} ...${node} /><${StateBadge} state=${node.state} />
        ${hasDeparted(node) ? html`<button class="quiet push" aria-label="Forget ${node.name}" onClick=${onClick}>Forget</button>` : html`<span class="muted push line link-stats">${joinDetails(linkText, node.version && `v${node.version}`)}</span>`}
      </div>
      ${node.devices.map((device) => html`<${DeviceRow} key=${device.name} node=${node} device=${device} />`)}
    </article>`;
}

export const NodeList = ({ cluster }) => html`
  <${Card} id="nodes" title="Nodes">
    ${sortNodes(cluster.nodes).map((node) => html`<${NodeRow} key=${node.id} node=${node} cluster=${cluster} />`)}
    ${!cluster.nodes.length && html`<p class="muted">No machine has joined yet.</p>`}
  <//>`;
