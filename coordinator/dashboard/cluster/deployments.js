// The card of each deployment: its shards, its load progress, and each node's busy fraction and decode time.

import { formatCount, formatDuration, joinDetails, formatMilliseconds, formatTokenRate, formatBytes } from "../format.js";
import { html } from "../view.js";
import { StackedBar, Card, StateBadge } from "../widgets.js";
import { UpgradeEstimates } from "./upgrade_estimates.js";
import { NodeName, getNodeColour } from "./node_badge.js";

function describeSplit({ split_mode: mode, shards }) {
  const nodeCount = new Set(shards.map((shard) => shard.node_id)).size;
  if (mode === "tensor") return `Tensor split: ${nodeCount} nodes each hold a slice of every layer, and work at once.`;
  return nodeCount > 1 ? `Layer split: ${nodeCount} nodes each hold some layers, and work in turn.` : null;
}

// The track represents the whole model: layers from left to right, and tensor-parallel slices from top to bottom.
function ShardRow({ shard, layerCount, shareOffset }) {
  const { first_layer: firstLayer, last_layer: lastLayer, share } = shard;
  const formatPercent = (fraction) => `${100 * fraction}%`;
  const style = { left: formatPercent(firstLayer / layerCount), width: formatPercent((lastLayer - firstLayer + 1) / layerCount), top: formatPercent(shareOffset), height: formatPercent(share) };
  const label = share < 1 ? `${Math.round(share * 100)}% of every layer` : firstLayer === lastLayer ? `layer ${firstLayer}` : `layers ${firstLayer}–${lastLayer}`;
  return html`
    <div class="shard">
      <${NodeName} id=${shard.node_id} name=${shard.node} />
      <div class="track"><span style=${{ ...style, "--colour": getNodeColour(shard.node_id) }} /></div>
      <span class="muted shard-label">${joinDetails(label, shard.device, shard.experts_in_ram && "experts in RAM")}</span>
    </div>`;
}

function SplitDiagram({ deployment }) {
  const { shards, split_mode: mode } = deployment;
  const layerCount = 1 + Math.max(...shards.map((shard) => shard.last_layer));
  const getShareOffset = (index) => (mode === "tensor" ? shards.slice(0, index).reduce((sum, shard) => sum + shard.share, 0) : 0);
  return html`<div class="split ${mode}">${shards.map((shard, index) => html`<${ShardRow} shard=${shard} layerCount=${layerCount} shareOffset=${getShareOffset(index)} />`)}</div>`;
}

function LoadProgress({ deployment }) {
  const parts = deployment.parts.map((part) => ({ amount: part.loaded_bytes, colour: getNodeColour(part.node_id), label: `${part.node}: ${formatBytes(part.loaded_bytes)} of ${formatBytes(part.weight_bytes)}` }));
  const [loadedBytes, totalBytes] = ["loaded_bytes", "weight_bytes"].map((key) => deployment.parts.reduce((sum, part) => sum + part[key], 0));
  return html`
    ${totalBytes > 0 && html`<${StackedBar} parts=${parts} total=${totalBytes} />`}
    <p>${joinDetails(totalBytes ? `${formatBytes(loadedBytes)} of ${formatBytes(totalBytes)} loaded` : "Loading", deployment.seconds_left && `about ${formatDuration(deployment.seconds_left)} left (predicted)`)}</p>`;
}

const formatStepTime = (ms, isMeasured) => `${isMeasured ? "" : "~"}${formatMilliseconds(ms)}`;

// Only a language model has a predicted rate, and decode steps.
function NodeLoadRow({ part, deployment }) {
  const stepTime = deployment.predicted_tokens_per_second && deployment.token_time.parts.find((other) => other.node_id === part.node_id);
  return html`
    <div class="shard node-load">
      <${NodeName} id=${part.node_id} name=${part.node} />
      <${StackedBar} parts=${[{ amount: part.busy_fraction, colour: getNodeColour(part.node_id) }]} total=${1} />
      <span class="muted shard-label">${joinDetails(`${Math.round(100 * part.busy_fraction)}% busy`, stepTime && formatStepTime(stepTime.ms, stepTime.measured))}</span>
    </div>`;
}

const NodeLoads = ({ deployment }) => html`
  <div class="split" title="Measured over the last 10 seconds">
    ${deployment.parts.map((part) => html`<${NodeLoadRow} part=${part} deployment=${deployment} />`)}
  </div>`;

// The ranks of a tensor split compute in parallel, so only the slowest one adds to the decode time.
function TokenTime({ deployment }) {
  const allParts = deployment.token_time.parts;
  const [nodes, network] = [allParts.filter((part) => part.node_id), allParts.find((part) => !part.node_id)];
  const slowest = nodes.reduce((a, b) => (b.ms > a.ms ? b : a));
  const criticalPath = deployment.split_mode === "tensor" ? [slowest] : nodes;
  const computeMilliseconds = criticalPath.reduce((sum, part) => sum + part.ms, 0);
  const formatTime = (ms) => formatStepTime(ms, network.measured);
  const parts = [...criticalPath, network].map((part) => ({ amount: part.ms, colour: part.node_id ? getNodeColour(part.node_id) : "var(--faint)", label: `${part.part}: ${formatTime(part.ms)}` }));
  const bottleneck = network.ms > slowest.ms ? "the network" : slowest.part;
  return html`
    <${StackedBar} parts=${parts} total=${computeMilliseconds + network.ms} />
    <p class="muted">
      ${network.measured ? "Measured" : "Predicted (~)"}: a decode step takes ${formatTime(computeMilliseconds)} of computing and ${formatTime(network.ms)} on the network. The bottleneck is <b>${bottleneck}</b>.
    </p>`;
}

function DecodeSpeed({ deployment, cluster }) {
  const { measured_tokens_per_second: measured, predicted_tokens_per_second: predicted } = deployment;
  return predicted && html`
    <p>${measured ? html`<b>${formatTokenRate(measured)}</b> measured, ${predicted} predicted` : html`<b>${formatTokenRate(predicted)}</b> predicted`}</p>
    ${deployment.token_time.parts.length > 1 && html`<${TokenTime} deployment=${deployment} />`}
    <${UpgradeEstimates} deployment=${deployment} cluster=${cluster} />`;
}

function DeploymentCard({ deployment, cluster }) {
  const { model, state, shards, head, context_size: context } = deployment;
  const slotUsage = `${deployment.active_requests} of ${formatCount(deployment.max_requests, "slot")} busy`;
  return html`
    <article class="deployment stack">
      <div class="row"><h3>${model}</h3><${StateBadge} state=${state} /></div>
      <p class="muted">${joinDetails(context && `${formatCount(context, "token")} of context`, slotUsage, deployment.engines > 1 && `${deployment.engines} engines`, `led by ${head}`)}</p>
      ${describeSplit(deployment) && html`<p>${describeSplit(deployment)}</p>`}
      ${shards.length > 0 && html`<${SplitDiagram} deployment=${deployment} />`}
      ${state !== "loading" && html`<${NodeLoads} deployment=${deployment} />`}
      <${state === "loading" ? LoadProgress : DecodeSpeed} deployment=${deployment} cluster=${cluster} />
      ${deployment.notes.map((note) => html`<p class="problem">${note}</p>`)}
    </article>`;
}

export const DeploymentList = ({ cluster }) => html`
  <${Card} id="running" title="Running">
    ${cluster.deployments.map((deployment) => html`<${DeploymentCard} key=${deployment.id} deployment=${deployment} cluster=${cluster} />`)}
    ${!cluster.deployments.length && html`<p class="muted">No model is loaded. One loads when it is first asked something, or with its Load button.</p>`}
  <//>`;
