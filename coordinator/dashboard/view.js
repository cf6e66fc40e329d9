// Renders the page. Preact patches the DOM, so a button stays the same element across updates.
// Templates interpolate values as text, never as markup.

import htm from "./vendor/htm.js";
import { h, render } from "./vendor/preact.js";

export const html = htm.bind(h);

let Page;
let isRenderPending = false;
let isPointerDown = false;

export function mountPage(component) {
  Page = component;
  renderPage();
}

// Rendering is deferred while a pointer is down, because a layout shift would send the click to another element.
function renderPage() {
  isRenderPending = isPointerDown;
  if (!isPointerDown) render(h(Page), document.body);
}

// Call this after any change to the displayed state.
export function scheduleRender() {
  if (!isRenderPending) setTimeout(renderPage);
  isRenderPending = true;
}

function handlePointerRelease() {
  if (isPointerDown && isRenderPending) setTimeout(renderPage);
  isPointerDown = false;
}

addEventListener("pointerdown", (event) => (isPointerDown = !event.button && Boolean(event.target.closest("button, a, summary"))));
for (const name of ["pointerup", "pointercancel", "blur"]) addEventListener(name, handlePointerRelease);

// A button's click can put another button under the pointer, so the rest of a double click on a button is discarded.
let wasButtonClicked = false;

function discardRepeatedClick(event) {
  if (event.detail === 1) wasButtonClicked = Boolean(event.target.closest("button"));
  if (event.detail < 2 || !wasButtonClicked) return;
  event.preventDefault();
  event.stopPropagation();
}

for (const name of ["mousedown", "click"]) addEventListener(name, discardRepeatedClick, { capture: true });

// The style sheet keeps the page this tall, so that a card that shrinks cannot reduce the scroll position.
addEventListener("scroll", () => document.body.style.setProperty("--viewport-bottom", `${scrollY && Math.floor(scrollY + document.documentElement.clientHeight)}px`));

// Return a function that sorts items by their first appearance, so that a new row is appended and moves no other row.
export function createStableSorter(getKey) {
  const indexByKey = new Map();
  return (items) => {
    for (const item of items) indexByKey.set(getKey(item), indexByKey.get(getKey(item)) ?? indexByKey.size);
    return items.toSorted((a, b) => indexByKey.get(getKey(a)) - indexByKey.get(getKey(b)));
  };
}
