// The chat page: the transcript and the message input.

import { Component } from "../vendor/preact.js";
import { html } from "../view.js";
import { Composer, focusComposerOnDesktop } from "./composer.js";
import * as conversation from "./conversation.js";
import { ConversationList } from "./conversation_list.js";
import { isRunning, stopGeneration } from "./generation.js";
import { hasUnsavedValues } from "./storage.js";
import { Turn } from "./turn.js";

// The list of messages. While it is scrolled to the bottom, it stays there as a response streams or its size changes.
class Transcript extends Component {
  element = null;
  wasAtBottom = true; // at the last scroll event
  resizeObserver = new ResizeObserver(() => this.componentDidUpdate(null, null, this.wasAtBottom));

  isAtBottom() {
    const { scrollHeight, scrollTop, clientHeight } = this.element;
    return scrollHeight - scrollTop - clientHeight < 4;
  }

  getSnapshotBeforeUpdate({ length }) {
    if (length && !this.props.length) this.element.scrollTop = 0; // the list of conversations starts with the newest
    return this.isAtBottom() || this.props.length > length;
  }

  componentDidMount() {
    this.componentDidUpdate(null, null, true);
    this.resizeObserver.observe(this.element);
  }

  componentWillUnmount() {
    this.resizeObserver.disconnect();
  }

  componentDidUpdate(_props, _state, shouldScroll) {
    if (shouldScroll && this.props.length) this.element.scrollTop = this.element.scrollHeight;
  }

  render({ children }) {
    const storeElement = (element) => void (this.element = element ?? this.element);
    const recordPosition = () => void (this.wasAtBottom = this.isAtBottom());
    return html`<div id="transcript" ref=${storeElement} onScroll=${recordPosition} role="log" tabindex="0" aria-label="Conversation" aria-busy=${isRunning()}>${children}</div>`;
  }
}

function startNewChat() {
  stopGeneration();
  conversation.startConversation();
  focusComposerOnDesktop();
}

export function ChatPage({ cluster }) {
  const models = cluster.models.filter((entry) => entry.kind === "text");
  const model = (models.find((entry) => entry.name === conversation.getSelectedModel()) ?? models.find((entry) => entry.state === "ready") ?? models[0])?.name;
  const turns = conversation.listTurns();
  const [startIndex, isEditing] = [conversation.getStartIndex(turns), conversation.listEditedTurns().length > 0];
  const firstSeenTurn = turns[0]?.index < startIndex && turns.find((turn) => turn.index >= startIndex);
  return html`
    <main id="chat" class="card">
      <div class="row">
        <select aria-label="Model" value=${model} onChange=${(event) => conversation.selectModel(event.target.value)}>
          ${models.map(({ name }) => html`<option key=${name} value=${name}>${name}</option>`)}
        </select>
        <button class="push" onClick=${startNewChat}>New chat</button>
      </div>
      <${Transcript} length=${turns.length}>
        ${turns.flatMap((turn) => [
          turn === firstSeenTurn && html`<p key="divider" class="muted divider">The model no longer sees the messages above.</p>`,
          html`<${Turn} key=${turn.id} turn=${turn} isLast=${turn === turns.at(-1)} startIndex=${startIndex} model=${model} cluster=${cluster} />`,
        ])}
        ${isEditing && html`<p class="row muted editing">Sending replaces the message that you are editing.<button class="quiet" onClick=${conversation.undoEdit}>Undo edit</button></p>`}
        ${!turns.length && !isEditing && html`
          <div class="empty">
            <p class="muted">${model ? "Chats are kept in this browser only." : html`There is no language model yet. <a href="#">Add one.</a>`}</p>
            <${ConversationList} />
          </div>`}
      <//>
      ${hasUnsavedValues() && html`<p class="problem">The browser's storage is full, so a reload would lose the latest messages. New chat lists the chats that you can delete.</p>`}
      <${Composer} model=${model} />
    </main>`;
}
