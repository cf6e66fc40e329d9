// Small components that several cards use.

import { html } from "./view.js";

const TONES = { live: "good", ready: "good", lost: "bad", silent: "bad", stalled: "bad", unavailable: "bad", unloaded: "", left: "" };

export const StateBadge = ({ state }) => html`<span class="pill ${TONES[state] ?? "warn"}">${state}</span>`;

export const Card = ({ id, title, action, children }) => html`
  <section id=${id} class="card" aria-label=${title}>
    <div class="row title"><h2>${title}</h2>${action}</div>
    ${children}
  </section>`;

// Each of `parts` has an `amount`, a `colour` and an optional `label`. `total` is the amount that fills the bar.
export const StackedBar = ({ parts, total }) => html`
  <div class="bar">
    ${parts.filter((part) => part.amount > 0).map((part) => html`
      <span title=${part.label} style=${{ width: `${((100 * part.amount) / total).toFixed(1)}%`, "--colour": part.colour }} />`)}
  </div>`;

// This uses execCommand, because the Clipboard API needs HTTPS, which a coordinator on a LAN does not have.
export function copyToClipboard(text, button) {
  const writeClipboardData = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  getSelection().selectAllChildren(button); // Safari copies only while something is selected
  addEventListener("copy", writeClipboardData);
  button.firstChild.data = document.execCommand("copy") ? "Copied" : "Not copied";
  removeEventListener("copy", writeClipboardData);
  getSelection().removeAllRanges();
  setTimeout(() => (button.firstChild.data = "Copy"), 1500);
}

export const CopyButton = ({ text, ...rest }) => html`
  <button type="button" onClick=${(event) => copyToClipboard(text, event.currentTarget)} ...${rest}>Copy</button>`;

export const CommandBox = ({ text }) => html`<div class="command"><code>${text}</code><${CopyButton} text=${text} /></div>`;

// Render a message from the coordinator, which puts the names of settings and commands between backticks.
export const MessageText = ({ text }) => html`<p>${text.split("`").map((part, index) => (index % 2 ? html`<code>${part}</code>` : part))}</p>`;
