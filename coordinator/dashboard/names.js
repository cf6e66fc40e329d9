// Shortens names so that those with a long common prefix can still be told apart.

import { html } from "./view.js";

const MIN_PREFIX_LENGTH = 6;
const MAX_WORD_OFFSET = 5; // a word that differs this early, such as Q4_K_M, is shown from its start
const LONG_WORD_OFFSET = 3; // how many characters of any other word are shown before its first difference
const segmenter = new Intl.Segmenter();

const listGraphemes = (text) => Array.from(segmenter.segment(text), ({ segment }) => segment);

function countCommonPrefix(name, other = "") {
  let length = 0;
  while (length < name.length && name[length] === other[length]) length++;
  return length;
}

// Return a map from each name to [prefix, suffix]. The suffix starts just before the name differs from the most similar
// one. The prefix is empty if the name differs from all others near its start.
export function splitNames(names) {
  const sorted = [...new Set(names)].sort();
  return new Map(sorted.map((name, index) => {
    const commonLength = Math.min(name.length - 1, Math.max(countCommonPrefix(name, sorted[index - 1]), countCommonPrefix(name, sorted[index + 1])));
    const commonWordLength = name.slice(0, commonLength).match(/[^-.: ]*$/)[0].length;
    const wordOffset = commonWordLength > MAX_WORD_OFFSET ? LONG_WORD_OFFSET : commonWordLength;
    const offset = commonLength - wordOffset < MIN_PREFIX_LENGTH ? 0 : segmenter.segment(name).containing(commonLength - wordOffset).index;
    return [name, [name.slice(0, offset), name.slice(offset)]];
  }));
}

// Render the `parts` of a name from `splitNames`. If they do not fit, the prefix is elided first.
export const ElidedName = ({ parts: [prefix, suffix] }) => html`
  <span class="elided">${prefix && html`<span class="line prefix">${prefix}</span>`}<span class="line suffix">${suffix}</span></span>`;

// Return the `parts` of a name from `splitNames` as text of about `maxLength` graphemes.
export function truncateName(parts, maxLength) {
  const [prefix, suffix] = parts.map(listGraphemes);
  if (prefix.length + suffix.length <= maxLength) return parts.join("");
  const suffixLength = Math.min(suffix.length, Math.floor((maxLength - 1) / 2));
  const start = [...prefix, ...suffix].slice(0, maxLength - 1 - suffixLength).join("");
  if (!prefix.length) return `${start}…${suffix.slice(-suffixLength).join("")}`;
  if (prefix.length <= maxLength - 1 - suffixLength) return `${[...prefix, ...suffix].slice(0, maxLength - 1).join("")}…`;
  return `${start}…${suffix.slice(0, suffixLength).join("")}${suffixLength < suffix.length ? "…" : ""}`;
}
