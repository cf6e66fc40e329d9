// Finds what reached a model's limit, so that the page offers to truncate the history only if that can help.

import { fetchJson } from "../api.js";

export const CONTEXT_ERROR_CODE = "context_length_exceeded";
const CONTEXT_LENGTH = /tokens > (\d+) maximum/; // a fixed wording of that error
const COUNT_TIMEOUT_SECONDS = 30;
const FULL_CONTEXT_FRACTION = 0.95;

// Return "message" if `question` alone exceeds the context that refused `answer`, "history" if it fits, or undefined.
export async function findPromptLimit(question, answer) {
  const contextLength = Number(CONTEXT_LENGTH.exec(answer.error)?.[1]);
  const body = { model: answer.model, messages: [{ role: "user", content: question }] };
  try {
    const { input_tokens: tokenCount } = await fetchJson("v1/messages/count_tokens", { body }, COUNT_TIMEOUT_SECONDS);
    return tokenCount >= contextLength ? "message" : "history";
  } catch (error) {
    return error.code === CONTEXT_ERROR_CODE ? "message" : undefined;
  }
}

// Return "history" if `totalTokens` filled the model's context, "output" if its token limit ended the answer, or undefined.
export async function findOutputLimit(model, totalTokens) {
  const entry = await fetchJson(`v1/models/${encodeURIComponent(model)}`).catch(() => null);
  if (entry) return totalTokens < FULL_CONTEXT_FRACTION * entry.context_length ? "output" : "history";
}
