// The diagram of the nodes and their links.

import { formatMilliseconds } from "../format.js";
import { truncateName } from "../names.js";
import { html } from "../view.js";
import { Card } from "../widgets.js";
import { getNameParts, getNodeColour, isDown, hasDeparted, getNodeNumber } from "./node_badge.js";

const WIDTH = 440;
const MAX_NODES_WITH_ALL_LINKS = 5; // with more nodes, only the links that a model uses are drawn
const MAX_NODES_WITH_LINK_LABELS = 3; // with more nodes, link labels would overlap the names
const MAX_NODES_WITH_NAMES = 8;
const MAX_NAME_WIDTH = 120;
const getPairKey = (a, b) => [a, b].sort().join();

// Return the keys of the node pairs that a deployment uses: a ring for a layer split, and a full mesh for a tensor split.
function listUsedPairs({ head_id: head, shards, split_mode: mode }) {
  const ring = [...new Set([head, ...shards.map((shard) => shard.node_id)])];
  if (mode === "tensor") return ring.flatMap((id, index) => ring.slice(index + 1).map((peerId) => getPairKey(id, peerId)));
  return ring.length > 1 ? ring.map((id, index) => getPairKey(id, ring[(index + 1) % ring.length])) : [];
}

// Return the nodes with each deployment's nodes adjacent and in ring order, so that its links do not cross.
function sortInRingOrder({ coordinator, nodes, deployments }) {
  const nodeById = new Map([{ ...coordinator, state: "live" }, ...nodes].map((node) => [node.id, node]));
  const deployedIds = deployments.flatMap((deployment) => [deployment.head_id, ...deployment.shards.map((shard) => shard.node_id)]);
  return [...new Set([...deployedIds, ...nodeById.keys()])].filter((id) => nodeById.has(id)).map((id) => nodeById.get(id));
}

const measuringContext = Object.assign(document.createElement("canvas").getContext("2d"), { font: "14px system-ui, sans-serif" });

function truncateToWidth(name, maxLength = 20) {
  const text = truncateName(getNameParts(name), maxLength);
  return maxLength > 5 && measuringContext.measureText(text).width > MAX_NAME_WIDTH ? truncateToWidth(name, maxLength - 1) : text;
}

function NodeCircle({ node, x, y, isAbove, radius, isNamed }) {
  return html`
    <g class=${isDown(node) ? "down" : hasDeparted(node) ? "left" : ""} style=${{ "--colour": getNodeColour(node.id) }}>
      <title>${node.name}</title>
      <circle cx=${x} cy=${y} r=${radius} />
      <text class="number" x=${x} y=${y + 4}>${getNodeNumber(node.id)}</text>
      ${isNamed && html`<text x=${x} y=${y + (isAbove ? -radius - 6 : radius + 15)}>${truncateToWidth(node.name)}</text>`}
    </g>`;
}

export function NetworkMap({ cluster }) {
  const nodes = sortInRingOrder(cluster);
  if (nodes.length < 2) return null;
  const height = nodes.length === 2 ? 80 : nodes.length <= MAX_NODES_WITH_ALL_LINKS ? 230 : 300;
  const radius = nodes.length > 16 ? 11 : 15;
  const positions = nodes.map((node, index) => {
    const angle = (2 * Math.PI * index) / nodes.length - Math.PI / (nodes.length === 2 ? 1 : 2);
    const verticalRadius = height / 2 - (nodes.length > MAX_NODES_WITH_NAMES ? 18 : 38);
    return { node, x: WIDTH / 2 + 150 * Math.cos(angle), y: height / 2 + verticalRadius * Math.sin(angle), isAbove: Math.sin(angle) < -0.1 };
  });
  const usedPairs = new Set(cluster.deployments.flatMap(listUsedPairs));
  const linkByPair = new Map(cluster.links.map((link) => [getPairKey(...link.between), link]));
  const lines = positions.flatMap((a, i) => positions.slice(i + 1).map((b) => {
    const pair = getPairKey(a.node.id, b.node.id);
    return { a, b, pair, link: linkByPair.get(pair), isUsed: usedPairs.has(pair) };
  })).filter(({ link, isUsed }) => isUsed || (link && nodes.length <= MAX_NODES_WITH_ALL_LINKS));
  const isIndirect = ({ link }) => link && link.lane !== "direct";
  return html`
    <${Card} id="map" title="Network">
      <svg viewBox="0 0 ${WIDTH} ${height}" role="img" aria-label="The nodes and their links">
        ${lines.map((line) => html`
          <line key=${line.pair} x1=${line.a.x} y1=${line.a.y} x2=${line.b.x} y2=${line.b.y} class="${line.isUsed ? "used" : ""} ${isIndirect(line) ? "indirect" : ""}">
            ${line.link && html`<title>${formatMilliseconds(line.link.rtt_ms)}, ${line.link.mbit_per_second} Mbit/s, ${line.link.lane}</title>`}
          </line>`)}
        ${lines.filter(({ link }) => link && nodes.length <= MAX_NODES_WITH_LINK_LABELS).map(({ a, b, pair, link }) => html`
          <text key="of ${pair}" class="small" x=${(a.x + b.x) / 2} y=${(a.y + b.y) / 2 + 4}>${formatMilliseconds(link.rtt_ms)}</text>`)}
        ${positions.map((position) => html`<${NodeCircle} key=${position.node.id} ...${position} radius=${radius} isNamed=${nodes.length <= MAX_NODES_WITH_NAMES} />`)}
      </svg>
      <p class="muted">
        ${usedPairs.size > 0 && "Blue links carry a model's tokens. "}${lines.some(isIndirect) && "Dashed ones are slower, as no direct connection could be made. "}
        ${nodes.length > MAX_NODES_WITH_NAMES && "The numbers are those under Nodes."}
      </p>
    <//>`;
}
