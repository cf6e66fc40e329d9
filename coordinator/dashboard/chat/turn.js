// One turn of the transcript: the user's message, its answers and the actions on them.

import { formatCount, formatDuration, joinDetails, formatTokenRate } from "../format.js";
import { html } from "../view.js";
import { CopyButton } from "../widgets.js";
import { focusComposer, focusComposerOnDesktop } from "./composer.js";
import { CONTEXT_ERROR_CODE } from "./context_limit.js";
import { editTurn, findAnswer, listHistory } from "./conversation.js";
import { generateAnswer, getFinishReason, isRunning } from "./generation.js";
import { Markdown } from "./markdown.js";

const LABEL_BY_FINISH_REASON = {
  stopped: "Stopped",
  interrupted: "Cut off when the page was closed",
  length: "Cut off: it reached the model's limit",
  error: "Failed",
};

function describeWait(model, cluster) {
  const state = cluster.models.find((entry) => entry.name === model)?.state;
  const remainingSeconds = cluster.deployments.find((entry) => entry.models.includes(model))?.seconds_left;
  if (state === "loading") return `Loading ${model}${remainingSeconds ? `, about ${formatDuration(remainingSeconds)} left` : ""}…`;
  return state === "ready" ? "Reading…" : `Waiting for ${model}…`;
}

function describeFailure({ error, code, limit }) {
  if (code !== CONTEXT_ERROR_CODE) return error;
  return `${limit === "message" ? "This message alone is longer than the model's context." : "The model's context is full."} ${error}`;
}

function TurnActions({ turn, model, startIndex }) {
  const { code, end: finishReason, limit = "history" } = turn.answers.at(-1);
  const canTruncate = (code === CONTEXT_ERROR_CODE || finishReason === "length") && limit === "history" && listHistory(turn, startIndex).length > 0;
  const createRetryHandler = (options) => () => {
    generateAnswer(turn, model, options);
    focusComposerOnDesktop();
  };
  const startEdit = () => {
    editTurn(turn);
    focusComposer();
  };
  return html`
    <button class="quiet" disabled=${!model} onClick=${createRetryHandler()}>Retry</button>
    <button class="quiet" onClick=${startEdit}>Edit my message</button>
    ${canTruncate && html`<button class="primary" onClick=${createRetryHandler({ shouldTruncate: true })}>Leave out the oldest messages and retry</button>`}`;
}

function Answer({ answer, cluster, actions }) {
  const [{ content, thinking }, finishReason] = [answer, getFinishReason(answer)];
  return html`
    ${thinking && html`
      <details class="thinking" open=${!content}><summary>Thinking</summary><${Markdown} text=${thinking} /></details>`}
    ${content && html`<${Markdown} text=${content} />`}
    ${!finishReason && !content && !thinking && html`<p class="muted">${describeWait(answer.model, cluster)}</p>`}
    ${finishReason === "stop" && !content && html`<p class="muted">The model gave no answer.</p>`}
    ${answer.error && html`<p class="problem" role="alert">${describeFailure(answer)}</p>`}
    <div class="row message-footer">
      ${LABEL_BY_FINISH_REASON[finishReason] && html`<span class="pill warn">${LABEL_BY_FINISH_REASON[finishReason]}</span>`}
      <span class="muted">${joinDetails(answer.model, answer.tokens && formatCount(answer.tokens, "token"), answer.speed && formatTokenRate(answer.speed))}</span>
      ${finishReason && content && html`<${CopyButton} class="quiet" text=${content} />`}
      ${finishReason && actions}
    </div>`;
}

// `startIndex` is the index of the oldest turn that the model sees.
export function Turn({ turn, isLast, startIndex, model, cluster }) {
  const [lastAnswer, usedAnswer] = [turn.answers.at(-1), findAnswer(turn)];
  const hasEnded = Boolean(getFinishReason(lastAnswer));
  // If a retry has ended without text, the answer that it would have replaced is shown above it.
  const visibleAnswers = hasEnded && usedAnswer && usedAnswer !== lastAnswer ? [usedAnswer, lastAnswer] : [lastAnswer];
  const earlierAnswers = turn.answers.filter((answer) => !visibleAnswers.includes(answer));
  const actions = isLast && !isRunning() && html`<${TurnActions} turn=${turn} model=${model} startIndex=${startIndex} />`;
  const leftOutClass = turn.index < startIndex ? "left-out" : "";
  return html`
    <article class="user ${leftOutClass}">${turn.question}</article>
    ${earlierAnswers.length > 0 && html`
      <details class="earlier-answers">
        <summary>${formatCount(earlierAnswers.length, "earlier answer")}</summary>
        ${earlierAnswers.map((answer) => html`<${Answer} answer=${answer} cluster=${cluster} />`)}
      </details>`}
    <article class="assistant ${leftOutClass}">
      ${visibleAnswers.map((answer) => html`<${Answer} answer=${answer} cluster=${cluster} actions=${answer === lastAnswer && actions} />`)}
      ${hasEnded && !usedAnswer && html`<p class="muted">With no answer, this message is not sent with later ones.</p>`}
    </article>`;
}
