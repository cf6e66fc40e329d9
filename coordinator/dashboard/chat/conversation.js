// The conversation that this tab shows, and the list of the others. `storage.js` describes a turn and an answer.

import { createId, getValue, listEntries, saveTurn, setValue } from "./storage.js";

let conversationId = sessionStorage.getItem("conversation") ?? getValue("conversation") ?? createId();
let selectedModel = sessionStorage.getItem("model") ?? getValue("model");
const deletedById = new Map(); // each deleted conversation, until this tab opens another one

export const getSelectedModel = () => selectedModel;

export function selectModel(name) {
  sessionStorage.setItem("model", (selectedModel = name));
  setValue("model", name);
}

// Make this conversation the one that a reload of this tab, or a new tab, opens.
function saveConversationId() {
  sessionStorage.setItem("conversation", conversationId);
  setValue("conversation", conversationId);
}

export const getDraft = (id = conversationId) => getValue(`draft/${id}`) ?? "";

export function setDraft(text) {
  setValue(`draft/${conversationId}`, text);
  saveConversationId();
}

const listStoredTurns = () => listEntries("turn/").map(([, turn]) => turn).sort((a, b) => a.index - b.index || a.id.localeCompare(b.id));
const listOwnTurns = () => listStoredTurns().filter((turn) => turn.conversationId === conversationId);
export const listTurns = () => listOwnTurns().filter((turn) => !turn.isEdited);
export const listEditedTurns = () => listOwnTurns().filter((turn) => turn.isEdited);

// Return the answer that later prompts include, which is the last one that has text.
export const findAnswer = (turn) => turn.answers.findLast((answer) => answer.content);

// Return the index of the oldest turn that the model sees. A truncation counts only once it has produced an answer.
export const getStartIndex = (turns) => turns.reduce((index, turn) => Math.max(index, findAnswer(turn)?.startIndex ?? 0), 0);

// Return the earlier turns in the prompt for `turn`. One without an answer is omitted: it was refused or abandoned.
export const listHistory = (turn, startIndex) => listTurns().filter((other) => other.index >= startIndex && other.index < turn.index && findAnswer(other));

// Return an unsaved turn that holds the draft. It replaces the edited turns.
export function createTurn() {
  for (const turn of listEditedTurns()) setValue(`turn/${turn.id}`, null);
  const index = (listTurns().at(-1)?.index ?? -1) + 1;
  return { id: createId(), conversationId, index, time: Date.now(), question: getDraft(), answers: [] };
}

// Hide `turn` until the next message is sent, and put its question before the draft.
export function editTurn(turn) {
  setDraft([turn.question, getDraft()].filter(Boolean).join("\n\n"));
  saveTurn({ ...turn, isEdited: true });
}

// Restore the turn that was edited last. Its question leaves the draft only if it is unchanged there.
export function undoEdit() {
  const [turn] = listEditedTurns();
  saveTurn({ ...turn, isEdited: false });
  if (`${getDraft()}\n\n`.startsWith(`${turn.question}\n\n`)) setDraft(getDraft().slice(turn.question.length + 2));
}

export function openConversation(id) {
  conversationId = id;
  deletedById.clear();
  saveConversationId();
}

// Open an empty conversation with a copy of the draft. The current one stays, because another tab may be showing it.
export function startConversation() {
  if (!listOwnTurns().length) return;
  const draft = getDraft();
  openConversation(createId());
  setDraft(draft);
}

// Return the other conversations, newest first. A deleted one keeps its row, so that the deletion can be undone.
export function listOtherConversations() {
  const turnsById = Map.groupBy(listStoredTurns(), (turn) => turn.conversationId);
  const ids = new Set([...turnsById.keys(), ...listEntries("draft/").map(([id]) => id)]);
  const stored = [...ids].map((id) => ({ id, turns: turnsById.get(id) ?? [], draft: getDraft(id) }));
  const getTime = ({ turns }) => turns.at(-1)?.time ?? 0;
  return [...stored, ...deletedById.values()].filter(({ id }) => id !== conversationId).sort((a, b) => getTime(b) - getTime(a) || a.id.localeCompare(b.id));
}

export function deleteConversation(conversation) {
  for (const turn of conversation.turns) setValue(`turn/${turn.id}`, null);
  setValue(`draft/${conversation.id}`, null);
  deletedById.set(conversation.id, { ...conversation, isDeleted: true });
}

export function restoreConversation({ id, turns, draft }) {
  turns.forEach(saveTurn);
  setValue(`draft/${id}`, draft);
  deletedById.delete(id);
}
