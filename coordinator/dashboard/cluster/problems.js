// The current problems, each with its cause and advice. They are derived from the latest status, so none outlives its cause.

import { formatCount, joinDetails } from "../format.js";
import { buildCommand, isRestricted, state } from "../state.js";
import { html, scheduleRender } from "../view.js";
import { Card, CommandBox, MessageText } from "../widgets.js";
import { DownloadActions, DownloadFiles, hasProblem } from "./downloads.js";
import { HubTokenInput } from "./hub_token.js";
import { isDown } from "./node_badge.js";

const ADVICE_BY_NODE_STATE = {
  lost: "It rejoins by itself once its worker runs and can be reached. If it is gone for good, forget it under Nodes.",
  silent: "Its heartbeats have stopped. Check that it is awake and on the network. Its models stay loaded meanwhile.",
};
const dismissedKeys = new Set();
let actionError = null;

// Show the error of the last action, until it is dismissed or another action starts.
export function setActionError(text) {
  actionError = text;
  scheduleRender();
}

// Show the dismissed problem of the model `name` again, because the user has asked for that model.
export function restoreModelProblem(name) {
  for (const problem of listProblems(state.cluster)) if (problem.model === name) dismissedKeys.delete(problem.key);
  scheduleRender();
}

function restoreProblems() {
  dismissedKeys.clear();
  scheduleRender();
}

function buildModelProblem({ name, state: phase, problem, problem_node: node, queue }) {
  const title = { loading: `${name} is loading again`, stalled: `${name} is waiting for a node`, unavailable: `${name} cannot be served` };
  const logAdvice = node && !isRestricted() && { advice: "That node's log may say more:", command: buildCommand("logs", node) };
  const isUrgent = phase === "stalled" || (queue > 0 && phase !== "loading");
  return { kind: "model", model: name, tone: isUrgent ? "bad" : "warn", title: title[phase] ?? `${name} could not run`, cause: problem, ...logAdvice };
}

function buildDownloadProblem(download) {
  const title = `The download of ${download.source} has ${download.stalled ? "stalled" : "failed"}`;
  const cause = download.error ?? "No data is arriving. It keeps trying, and Resume makes a new connection now.";
  return { kind: "download", tone: "warn", title, cause, download };
}

// A problem is new if its cause is worded differently. The figures in a cause change while the problem stays the same.
const getProblemKey = ({ kind, title, cause = "", download }) => JSON.stringify([title, download?.id, kind === "notice" ? cause : cause.replace(/[\d.,]+/g, "")]);

// Return all current problems, including the dismissed ones.
function listProblems(cluster) {
  const problems = [
    ...cluster.nodes.filter(isDown).map((node) => ({ kind: "node", tone: "bad", title: `${node.name} is ${node.state}`, advice: ADVICE_BY_NODE_STATE[node.state] })),
    ...cluster.models.filter((model) => model.problem).map(buildModelProblem),
    ...state.downloads.filter(hasProblem).map(buildDownloadProblem),
    ...cluster.nodes.flatMap((node) => node.problems.map((cause) => ({ kind: "notice", tone: "warn", title: `On ${node.name}`, cause }))),
    ...cluster.notices.map((cause) => ({ kind: "notice", tone: "warn", title: "On the network", cause })),
  ].map((problem) => ({ ...problem, key: getProblemKey(problem) }));
  for (const key of dismissedKeys) if (!problems.some((problem) => problem.key === key)) dismissedKeys.delete(key); // show the problem again if it recurs
  return problems;
}

// Return the header's tone and text. The text counts each kind of problem, so that no kind hides another.
export function summarizeHealth(cluster) {
  const problems = listProblems(cluster);
  const [downCount, modelCount, downloadCount, noticeCount] = ["node", "model", "download", "notice"].map((kind) => problems.filter((entry) => entry.kind === kind).length);
  const liveCount = cluster.nodes.filter((node) => node.state === "live").length;
  const loading = cluster.deployments.find((entry) => entry.state === "loading");
  const summary = joinDetails(
    downCount && `${formatCount(downCount, "node")} down`,
    modelCount && `${formatCount(modelCount, "model")} in trouble`,
    downloadCount && `${formatCount(downloadCount, "download")} in trouble`,
    noticeCount && formatCount(noticeCount, "notice"),
    loading && `Loading ${loading.model}`,
    !liveCount && "No workers: add a machine",
  );
  if (!summary) return ["good", `Healthy · ${formatCount(liveCount, "node")}`];
  return [problems.some((entry) => entry.tone === "bad") ? "bad" : "warn", joinDetails(summary, liveCount && `${liveCount} live`)];
}

function ProblemRow({ tone, title, cause, advice, command, download, onDismiss }) {
  return html`
    <article class="stack alarm ${tone}">
      <div class="row title"><h3>${title}</h3><button class="quiet" aria-label="Dismiss: ${title}" onClick=${onDismiss}>Dismiss</button></div>
      ${cause && html`<${MessageText} text=${cause} />`}${advice && html`<p>${advice}</p>`}${command && html`<${CommandBox} text=${command} />`}
      ${download && html`<${DownloadFiles} download=${download} /><${DownloadActions} download=${download} /><${HubTokenInput} />`}
    </article>`;
}

export function ProblemList({ cluster }) {
  const problems = listProblems(cluster);
  const visibleProblems = problems.filter((problem) => !dismissedKeys.has(problem.key));
  const dismissedCount = problems.length - visibleProblems.length;
  const createDismissHandler = (key) => () => dismissedKeys.add(key) && scheduleRender();
  return (problems.length > 0 || actionError) && html`
    <${Card} id="problems" title="Needs attention" action=${dismissedCount > 0 && html`<button class="quiet" onClick=${restoreProblems}>Show ${dismissedCount} dismissed</button>`}>
      ${actionError && html`<${ProblemRow} tone="warn" title="That did not work" cause=${actionError} onDismiss=${() => setActionError(null)} />`}
      ${visibleProblems.map((problem) => html`<${ProblemRow} ...${problem} onDismiss=${createDismissHandler(problem.key)} />`)}
    <//>`;
}
