// Blocks unintended activation of controls: by a double click, by a click on a button that has just replaced another,
// by Space while typing, and by a held or repeated Enter.

import { delegateEvent, findElement, findElements } from "./dom.js";
import { addRenderListener } from "./page.js";

// The default double-click interval of desktop systems.
const GUARD_DURATION_MS = 500;
// A pointer that moves further than this is being aimed at something else.
const POINTER_TOLERANCE_PX = 12;

let pointer = null;
let guardOrigin = null;
let guardTimer;
let buttonAtPointer;
let lastClickTarget;
let dialogOpenTime = -Infinity;

// While `data-click-guard` is set, the style sheet makes controls ignore the pointer.
function startClickGuard() {
  guardOrigin = pointer;
  document.documentElement.toggleAttribute("data-click-guard", true);
  clearTimeout(guardTimer);
  guardTimer = setTimeout(endClickGuard, GUARD_DURATION_MS);
}

function endClickGuard() {
  guardOrigin = null;
  document.documentElement.removeAttribute("data-click-guard");
}

function trackPointer(event) {
  pointer = { x: event.clientX, y: event.clientY };
  buttonAtPointer = event.target.closest?.("button");
  const distance = guardOrigin && Math.hypot(pointer.x - guardOrigin.x, pointer.y - guardOrigin.y);
  if (distance > POINTER_TOLERANCE_PX) endClickGuard();
}

function containsPointer(element) {
  const { left, right, top, bottom } = element.getBoundingClientRect();
  return pointer.x >= left && pointer.x <= right && pointer.y >= top && pointer.y <= bottom;
}

function guardReplacedButton() {
  if (!pointer) return;
  const button = findElements("button", findElement("dialog[open]") ?? document).find(containsPointer);
  if (button && button !== buttonAtPointer) startClickGuard();
  buttonAtPointer = button;
}

function filterClick(event) {
  const control = event.target.closest("button, a, label, input, summary");
  if (!control) return;
  // `detail` is the system's click count, which also spans page loads. It is 0 for a keyboard activation.
  const isRepeat = event.detail > 1 && (control.matches("button") || control !== lastClickTarget);
  if (isRepeat || control.ariaDisabled === "true") {
    event.preventDefault();
    event.stopImmediatePropagation();
    return;
  }
  lastClickTarget = control;
  if (event.detail > 0 && control.matches("button, a")) startClickGuard();
}

function filterKey(event) {
  const isSpaceOnSubmit = event.key === " " && event.target.matches("button") && event.target.form?.dataset.post;
  if (isSpaceOnSubmit && event.target.type === "submit") event.preventDefault();
  if (event.type === "keyup") return;
  if (event.key !== "Enter") dialogOpenTime = -Infinity;
  const isRepeat = event.repeat || performance.now() - dialogOpenTime < GUARD_DURATION_MS;
  if (event.key === "Enter" && isRepeat && event.target.matches("button, input")) event.preventDefault();
}

const capture = { capture: true };
document.addEventListener("pointermove", trackPointer, capture);
document.addEventListener("pointerdown", trackPointer, capture);
document.addEventListener("click", filterClick, capture);
document.addEventListener("keydown", filterKey, capture);
document.addEventListener("keyup", filterKey, capture);
document.addEventListener("close", guardReplacedButton, capture);
delegateEvent("dialogopen", "dialog", () => {
  dialogOpenTime = performance.now();
});
delegateEvent("input", "dialog", () => {
  dialogOpenTime = -Infinity;
});
addRenderListener(guardReplacedButton);
