// The list of earlier conversations, which an empty chat shows.

import { html } from "../view.js";
import { deleteConversation, listOtherConversations, openConversation, restoreConversation } from "./conversation.js";

const MAX_TITLE_LENGTH = 100;

function ConversationRow({ conversation }) {
  const { id, turns, draft, isDeleted } = conversation;
  const title = (turns[0]?.question ?? draft).slice(0, MAX_TITLE_LENGTH).trim();
  const [verb, applyAction] = isDeleted ? ["Undo", restoreConversation] : ["Delete", deleteConversation];
  return html`
    <li class="item">
      <button class="quiet line" disabled=${isDeleted} onClick=${() => openConversation(id)}>${title}</button>
      <button class="quiet fixed" aria-label="${verb}: ${title}" onClick=${() => applyAction(conversation)}>${verb}</button>
    </li>`;
}

export function ConversationList() {
  const conversations = listOtherConversations();
  return conversations.length > 0 && html`
    <h2>Earlier chats</h2>
    <ul id="conversations">${conversations.map((conversation) => html`<${ConversationRow} key=${conversation.id} conversation=${conversation} />`)}</ul>`;
}
