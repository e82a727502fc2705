// Keyboard shortcuts. A shortcut only navigates, selects, focuses a control or opens a dialog; deciding takes Enter.

import { delegateEvent, findElement, findElements, isTextField } from "./dom.js";
import { findAdjacentRow, getCurrentRow, showRow } from "./inbox.js";

// A printable key that is not a shortcut means that text is being typed outside a field. Shortcuts are then ignored
// until no key has been pressed for this long.
const TYPING_TIMEOUT_MS = 1000;

let lastTypingTime = -Infinity;

function showAdjacentRow(direction) {
  const row = findAdjacentRow(direction);
  if (row) showRow(row);
}

function findShortcut(key) {
  if (key === "j") return () => showAdjacentRow(1);
  if (key === "k") return () => showAdjacentRow(-1);
  if (key === "x") return () => getCurrentRow()?.querySelector("input")?.click();
  const control = findElements("[data-key]").find((element) => element.dataset.key === key);
  if (!control) return null;
  return control.dataset.open ? () => control.click() : () => control.focus();
}

delegateEvent("keydown", "body", (_body, event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || findElement("dialog[open]")) return;
  if (event.key === "Escape") {
    lastTypingTime = -Infinity;
    findElement("#headline")?.focus();
  }
  const isPrintable = [...event.key].length === 1;
  const isToggle = event.key === " " && event.target.matches("input, summary");
  if (!isPrintable || isToggle || isTextField(event.target)) return;

  const isTyping = performance.now() - lastTypingTime < TYPING_TIMEOUT_MS;
  const runShortcut = isTyping ? null : findShortcut(event.key.toLowerCase());
  if (runShortcut) {
    event.preventDefault();
    runShortcut();
    return;
  }
  lastTypingTime = performance.now();
  // The text may have started with "a", which focused Approve, and may end with Enter.
  if (event.target.matches("#decision button")) findElement("#headline").focus();
});
