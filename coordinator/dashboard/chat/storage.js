// The conversations in localStorage. Each turn and each draft has its own key, so a tab never overwrites another's.
//
// These keys and field names are a stored format:
//   chat/turn/ID             { id, conversationId, index, time, question, answers, isEdited }
//   chat/draft/CONVERSATION  the unsent text
//   chat/conversation        the conversation that a new tab opens
//   chat/model               the model that a new tab selects
// An answer has `id`, `model`, `content`, `thinking`, `tokens`, `speed`, `error`, `code`, `savedAt` and these:
//   end         "stop" or "length" from the model, "stopped" by the user, "interrupted" or "error". Unset while it streams
//   startIndex  the index of the oldest turn that its prompt could include
//   limit       what reached the model's limit: "history", "message" or "output". Unset if that is unknown

import { scheduleRender } from "../view.js";

const PREFIX = "chat/";
const LEGACY_KEY = "chat";
const valueByKey = new Map();
const unsavedKeys = new Set();

export const createId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
export const getValue = (key) => valueByKey.get(key);
export const listEntries = (prefix) => [...valueByKey].filter(([key]) => key.startsWith(prefix)).map(([key, value]) => [key.slice(prefix.length), value]);
export const hasUnsavedValues = () => unsavedKeys.size > 0;

// Store `value`, or delete `key` if `value` is empty. If the storage is full, the next write tries again.
export function setValue(key, value) {
  if (value) valueByKey.set(key, value);
  else valueByKey.delete(key);
  for (const pendingKey of new Set([key, ...unsavedKeys])) {
    try {
      if (valueByKey.has(pendingKey)) localStorage.setItem(PREFIX + pendingKey, JSON.stringify(valueByKey.get(pendingKey)));
      else localStorage.removeItem(PREFIX + pendingKey);
      unsavedKeys.delete(pendingKey);
    } catch {
      unsavedKeys.add(pendingKey);
    }
  }
  scheduleRender();
}

export const saveTurn = (turn) => setValue(`turn/${turn.id}`, turn);

function readJson(storageKey) {
  try {
    return JSON.parse(localStorage.getItem(storageKey));
  } catch {
    return null;
  }
}

function loadValue(storageKey) {
  if (!storageKey?.startsWith(PREFIX)) return;
  const [key, value] = [storageKey.slice(PREFIX.length), readJson(storageKey)];
  if (value) valueByKey.set(key, value);
  else valueByKey.delete(key);
}

// Store release 0.2's list of `messages` as the turns of a new conversation, and return its ID.
function importMessages(messages) {
  const [conversationId, turns] = [createId(), []];
  let startIndex = 0;
  for (const { role, isLeftOut, ...message } of messages) {
    if (role === "user") turns.push({ id: createId(), conversationId, index: turns.length, time: Date.now(), question: message.content, answers: [] });
    else turns.at(-1)?.answers.push({ end: "interrupted", ...message, startIndex });
    if (isLeftOut) startIndex = turns.length;
  }
  for (const turn of turns) saveTurn(turn.answers.length ? turn : { ...turn, answers: [{ content: "", end: "interrupted", startIndex }] });
  return conversationId;
}

// Convert the single value in which release 0.2 stored its chat.
function importLegacyChat() {
  const legacyChat = readJson(LEGACY_KEY);
  if (!legacyChat) return;
  localStorage.removeItem(LEGACY_KEY); // the storage may not have room for both copies
  importMessages(legacyChat.replaced ?? []);
  const conversationId = importMessages(legacyChat.messages ?? []);
  setValue(`draft/${conversationId}`, legacyChat.draft);
  setValue("conversation", conversationId);
  setValue("model", legacyChat.model);
}

Object.keys(localStorage).forEach(loadValue);
importLegacyChat();
addEventListener("storage", ({ key }) => {
  loadValue(key);
  scheduleRender();
});
