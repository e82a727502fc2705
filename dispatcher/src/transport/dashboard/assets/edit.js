// The dialog in which an approver edits a call's input.

import { submitDecision } from "./decision.js";
import { createElement, delegateEvent, findElement, findElements } from "./dom.js";
import { registerFormHandler } from "./forms.js";

const getEditors = () => findElements("#edit [data-field]");
const isChanged = (editor) => editor.value !== editor.defaultValue;

// Keeps each number's source text, because a double would round long numbers.
function parseExactJson(text) {
  return JSON.parse(text, (_key, value, { source }) => (typeof value === "number" ? JSON.rawJSON(source) : value));
}

// Returns the editor's `"name":value` JSON text, or "" if the field was emptied.
function serializeMember(editor) {
  const { field, member } = editor.dataset;
  if (!isChanged(editor)) return member;
  if (editor.value === "") return "";
  if (!editor.matches(".json")) return `${field}:${JSON.stringify(editor.value)}`;
  try {
    JSON.parse(editor.value);
  } catch {
    throw new Error(`${field} must be JSON, such as 12.5, true or "text".`);
  }
  return `${field}:${editor.value}`;
}

function getEditedInput() {
  if (!getEditors().some(isChanged)) throw new Error("Nothing has been changed.");
  return parseExactJson(`{${getEditors().map(serializeMember).filter(Boolean).join(",")}}`);
}

// Returns the common prefix, the deleted words, the inserted words and the common suffix.
function renderDiff(before, after) {
  const deleted = before.split(/(\s+)/);
  const inserted = after.split(/(\s+)/);
  let prefix = "";
  let suffix = "";
  while (deleted.length && deleted[0] === inserted[0]) {
    prefix += deleted.shift();
    inserted.shift();
  }
  while (deleted.length && deleted.at(-1) === inserted.at(-1)) {
    suffix = deleted.pop() + suffix;
    inserted.pop();
  }
  return [prefix, createElement("del", deleted.join("")), createElement("ins", inserted.join("")), suffix];
}

function renderChange(editor) {
  const cell = createElement("td", ...renderDiff(editor.defaultValue, editor.value));
  cell.className = "text";
  return createElement("tr", createElement("th", editor.parentNode.firstChild.data.trim()), cell);
}

function showChanges() {
  const rows = getEditors().filter(isChanged).map(renderChange);
  if (rows.length === 0) rows.push(createElement("tr", createElement("td", "None yet")));
  findElement("#changes").replaceChildren(...rows);
}

registerFormHandler("edit", (form, submitter) => submitDecision(form, submitter, { input: getEditedInput() }));
delegateEvent("dialogopen", "#edit", showChanges);
delegateEvent("input", "#edit", showChanges);
delegateEvent("keydown", "#edit [data-single-line]", (editor, event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  findElement("button.primary", editor.form).focus();
});
