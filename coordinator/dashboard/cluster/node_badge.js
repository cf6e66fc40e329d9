// Assigns each node the number, colour and short name that identify it on every card.

import { ElidedName, splitNames } from "../names.js";
import { html } from "../view.js";

const numberById = new Map();
let partsByName = new Map();

// Number the nodes in list order and compare their names. Call this before any card is rendered.
export function registerNodes({ coordinator, nodes }) {
  for (const node of nodes) getNodeNumber(node.id);
  partsByName = splitNames([coordinator, ...nodes].map((node) => node.name));
}

export const getNameParts = (name) => partsByName.get(name) ?? ["", name];

export function getNodeNumber(id) {
  if (!numberById.has(id)) numberById.set(id, numberById.size + 1);
  return numberById.get(id);
}

// Steps of the golden angle keep any number of hues apart.
export const getNodeColour = (id) => `oklch(var(--lightness) 0.13 ${((260 + (getNodeNumber(id) - 1) * 137.508) % 360).toFixed(0)})`;

export const NodeName = ({ id, name }) => html`
  <span class="name" title=${name}><i style=${{ "--colour": getNodeColour(id) }}>${getNodeNumber(id)}</i><b><${ElidedName} parts=${getNameParts(name)} /></b></span>`;

export const isDown = (node) => ["lost", "silent"].includes(node.state);
export const hasDeparted = (node) => ["lost", "left"].includes(node.state);
