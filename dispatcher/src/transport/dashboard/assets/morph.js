// Updates the DOM in place to match newly rendered markup, which preserves focus, scroll position and typed text.
//
// Markup opts out with attributes:
//   data-keep     the element and its content are never updated
//   data-own      names one attribute that the script manages
//   data-stable-list   a list whose rows keep their positions; each row's `data-id` is sent with page requests

import { findElements } from "./dom.js";

const FROZEN_SELECTOR = "[data-keep], .error-message, dialog[open], select:focus, form:has(button:active)";
const CLIENT_ATTRIBUTES = ["open", "aria-busy", "autocomplete"];
const CLOSED_ROW_RETENTION_MS = 20_000;

const closeTimes = new WeakMap();

function morphElement(current, rendered) {
  if (current.matches(FROZEN_SELECTOR)) return;
  for (const name of new Set([...current.getAttributeNames(), ...rendered.getAttributeNames()])) {
    if (CLIENT_ATTRIBUTES.includes(name) || name === current.dataset.own) continue;
    const value = rendered.getAttribute(name);
    if (value === null) current.removeAttribute(name);
    else if (value !== current.getAttribute(name)) current.setAttribute(name, value);
  }
  if (current.matches("[data-stable-list]")) morphStableList(current, rendered);
  else morphChildren(current, rendered);
}

// The key includes the action, so a focused or half-clicked control is never reused for a different one.
function getMatchKey(element) {
  const { post, open } = element.dataset;
  return [element.tagName, element.id || element.getAttribute("class"), post, open].join(" ");
}

export function morphChildren(current, rendered) {
  const unmatched = Map.groupBy(current.children, getMatchKey);
  const matches = new Map([...rendered.children].map((child) => [child, unmatched.get(getMatchKey(child))?.shift()]));
  for (const child of [...unmatched.values()].flat()) child.remove();

  let cursor = current.firstChild;
  const removeAtCursor = () => {
    const node = cursor;
    cursor = cursor.nextSibling;
    node.remove();
  };
  for (const node of [...rendered.childNodes]) {
    if (node instanceof Text && cursor instanceof Text) {
      if (cursor.data !== node.data) cursor.data = node.data;
      cursor = cursor.nextSibling;
      continue;
    }
    const match = matches.get(node);
    // Moving an element would blur it, so its predecessors are detached and, if they match, inserted again later.
    if (match?.contains(document.activeElement)) while (cursor !== match) removeAtCursor();
    while (match && cursor instanceof Text) removeAtCursor();
    if (match && match === cursor) cursor = cursor.nextSibling;
    else current.insertBefore(match ?? node, cursor);
    if (match) morphElement(match, node);
  }
  while (cursor) removeAtCursor();
}

// New rows are appended. A closed row, which the server renders on request, stays until the list is not in use.
function morphStableList(list, rendered) {
  const renderedRows = new Map([...rendered.children].map((row) => [row.id, row]));
  for (const row of [...list.children]) {
    if (renderedRows.has(row.id)) morphElement(row, renderedRows.get(row.id));
    else row.toggleAttribute("data-closed", true);
    renderedRows.delete(row.id);
    if (row.hasAttribute("data-closed")) expireRow(list, row);
  }
  list.append(...renderedRows.values().filter((row) => !row.hasAttribute("data-closed")));
}

function expireRow(list, row) {
  for (const checkbox of findElements("input", row)) {
    checkbox.checked = false;
    checkbox.disabled = true;
  }
  if (!closeTimes.has(row)) closeTimes.set(row, Date.now());
  const isExpired = Date.now() - closeTimes.get(row) > CLOSED_ROW_RETENTION_MS;
  if (isExpired && !row.matches(":has([aria-current])") && !list.matches(":hover, :focus-within")) row.remove();
}
