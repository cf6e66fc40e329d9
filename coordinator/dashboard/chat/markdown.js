// Renders a model's Markdown. That output is untrusted, so there are three defences: HTML is escaped and images become
// links, the result is sanitised, and the page's content security policy allows no other origin and no inline script.

import { Marked } from "../vendor/marked.js";
import { Component } from "../vendor/preact.js";
import DOMPurify from "../vendor/purify.js";
import { html } from "../view.js";
import { copyToClipboard } from "../widgets.js";

const SANITIZER_OPTIONS = {
  ALLOWED_TAGS: "a blockquote br button code del div em h1 h2 h3 h4 h5 h6 hr li ol p pre span strong table tbody td th thead tr ul".split(" "),
  ALLOWED_ATTR: ["href", "title", "start", "align", "class"],
  ALLOWED_URI_REGEXP: /^(https?:|mailto:)/i,
  ADD_URI_SAFE_ATTR: ["start", "align"],
  ALLOW_DATA_ATTR: false,
};

const escapeHtml = (text) => new Option(text).innerHTML;

const marked = new Marked({
  breaks: true,
  tokenizer: { html() {}, tag() {} }, // with no match, the markup is read as text
  renderer: {
    image({ href, text }) {
      return this.link({ href, text, tokens: [{ type: "text", text: `Image: ${text || href}` }] });
    },
    checkbox: ({ checked }) => (checked ? "☑ " : "☐ "),
    code: ({ text, lang = "" }) =>
      `<div class="code"><div class="row"><span class="muted">${escapeHtml(lang)}</span><button class="push quiet">Copy</button></div>` +
      `<pre><code>${escapeHtml(text)}</code></pre></div>`,
  },
});

DOMPurify.addHook("afterSanitizeAttributes", (node) => {
  if (node.href) Object.assign(node, { target: "_blank", rel: "noopener noreferrer" });
});

function copyCode({ target }) {
  if (target.matches("button")) copyToClipboard(target.closest(".code").querySelector("code").textContent, target);
}

// Only the block that has changed is parsed again, so a long response renders quickly and keeps its text selection.
export class Markdown extends Component {
  blocks = new Map();

  shouldComponentUpdate({ text }) {
    return text !== this.props.text;
  }

  render({ text }) {
    const [previousBlocks, tokens] = [this.blocks, marked.lexer(text)];
    const definitionCount = Object.keys(tokens.links).length; // a later link definition can turn earlier text into a link
    this.blocks = new Map();
    const blocks = tokens.filter((token) => token.type !== "space").map((token) => {
      const key = `${definitionCount} ${token.raw}`;
      const markup = previousBlocks.get(key) ?? DOMPurify.sanitize(marked.parser([token]), SANITIZER_OPTIONS);
      this.blocks.set(key, markup);
      return html`<div dangerouslySetInnerHTML=${{ __html: markup }} />`;
    });
    return html`<div class="markdown" onClick=${copyCode}>${blocks}</div>`;
  }
}
