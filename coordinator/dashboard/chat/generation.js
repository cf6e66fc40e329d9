// Streams the answer to a turn. A tab runs one generation at a time.

import { ApiError, describeError, streamEvents } from "../api.js";
import { scheduleRender } from "../view.js";
import { CONTEXT_ERROR_CODE, findOutputLimit, findPromptLimit } from "./context_limit.js";
import { createTurn, findAnswer, getDraft, getStartIndex, listHistory, listTurns, selectModel, setDraft } from "./conversation.js";
import { createId, getValue, saveTurn } from "./storage.js";

const RENDER_INTERVAL_MILLISECONDS = 80;
const SAVE_INTERVAL_MILLISECONDS = 1000;
const SAVE_TIMEOUT_MILLISECONDS = 15_000; // an unfinished answer that no tab has saved for this long is interrupted
let generation = null; // { answer, controller, saveAnswer }
let isUnloading = false;

export const isRunning = () => generation !== null;
export const stopGeneration = () => generation?.controller.abort();

// Return how `answer` ended, or undefined while this tab or another one streams it.
export function getFinishReason(answer) {
  const isAbandoned = answer !== generation?.answer && Date.now() - answer.savedAt > SAVE_TIMEOUT_MILLISECONDS;
  return answer.end ?? (isAbandoned ? "interrupted" : undefined);
}

// Unloading the page aborts the request, which must not be reported as a coordinator error.
addEventListener("beforeunload", () => {
  isUnloading = true;
  setTimeout(() => (isUnloading = false), 1000);
});
addEventListener("pagehide", () => {
  if (generation) generation.answer.end ??= "interrupted";
  generation?.saveAnswer();
});
addEventListener("visibilitychange", () => generation?.saveAnswer()); // a phone may discard a hidden page with no other event

// Stream the response to `messages` into `answer`, and return its finish reason and its total token count.
async function streamAnswer(answer, messages, signal) {
  const body = { model: answer.model, messages, stream: true, stream_options: { include_usage: true } };
  let [timer, finishReason, totalTokens] = [null, "stop", undefined];
  for await (const { choices, timings, usage } of streamEvents("v1/chat/completions", body, signal)) {
    answer.content += choices[0]?.delta.content ?? "";
    answer.thinking += choices[0]?.delta.reasoning_content ?? "";
    answer.speed = timings?.predicted_per_second ?? answer.speed;
    answer.tokens = usage?.completion_tokens ?? answer.tokens;
    finishReason = choices[0]?.finish_reason ?? finishReason;
    totalTokens = usage?.total_tokens ?? totalTokens;
    timer ??= setTimeout(() => {
      timer = null;
      scheduleRender();
    }, RENDER_INTERVAL_MILLISECONDS);
  }
  return { finishReason, totalTokens };
}

// Return the start index that omits the older half of `history`.
const halveHistory = (history) => history[Math.ceil(history.length / 2) - 1].index + 1;

// Fill in `answer`. With `shouldTruncate`, halve the history until the prompt fits.
async function requestAnswer(turn, answer, signal, shouldTruncate) {
  const fullHistory = listHistory(turn, answer.startIndex);
  for (let history = fullHistory; ; ) {
    if (shouldTruncate && history.length) answer.startIndex = halveHistory(history);
    history = fullHistory.filter(({ index }) => index >= answer.startIndex);
    const messages = history.flatMap((other) => [{ role: "user", content: other.question }, { role: "assistant", content: findAnswer(other).content }]);
    try {
      const { finishReason, totalTokens } = await streamAnswer(answer, [...messages, { role: "user", content: turn.question }], signal);
      if (finishReason === "length") answer.limit = await findOutputLimit(answer.model, totalTokens);
      return void (answer.end = finishReason);
    } catch (error) {
      if (signal.aborted || isUnloading) return void (answer.end = signal.aborted ? "stopped" : "interrupted");
      const isTooLong = error.code === CONTEXT_ERROR_CODE && !answer.content && !answer.thinking;
      if (isTooLong && shouldTruncate && history.length) continue;
      const isDisconnected = !(error instanceof ApiError) && (answer.content || answer.thinking);
      const failure = { end: "error", error: isDisconnected ? "The connection to the coordinator was lost." : describeError(error), code: error.code };
      if (isTooLong) failure.limit = history.length ? await findPromptLimit(turn.question, { ...answer, ...failure }) : "message";
      return void Object.assign(answer, failure);
    }
  }
}

// Add an answer to `turn`. Its earlier answers are kept, unless they are empty.
export async function generateAnswer(turn, model, { shouldTruncate = false } = {}) {
  if (generation || !model) return;
  const answer = { id: createId(), model, content: "", thinking: "", startIndex: getStartIndex(listTurns()), savedAt: Date.now() };
  const answers = [...turn.answers.filter((earlier) => earlier.content || earlier.thinking), answer];
  const saveAnswer = () => {
    const storedTurn = getValue(`turn/${turn.id}`);
    answer.savedAt = Date.now();
    if (storedTurn) saveTurn({ ...storedTurn, answers: storedTurn.answers.map((other) => (other.id === answer.id ? answer : other)) });
    else stopGeneration(); // another tab has deleted the conversation
  };
  generation = { answer, controller: new AbortController(), saveAnswer };
  saveTurn({ ...turn, answers });
  selectModel(model);
  const timer = setInterval(saveAnswer, SAVE_INTERVAL_MILLISECONDS);
  await requestAnswer(turn, answer, generation.controller.signal, shouldTruncate);
  clearInterval(timer);
  generation = null;
  saveAnswer();
  scheduleRender();
}

export function sendDraft(model) {
  if (generation || !model || !getDraft().trim()) return;
  const turn = createTurn();
  setDraft("");
  generateAnswer(turn, model);
}
