// Submits each `form[data-post]` as JSON. `data-then` names its handler; the default refreshes the page.
// A hidden `if_version` field is the version that the user saw: refreshes do not update an open dialog.

import { delegateEvent, findElement, findElements } from "./dom.js";
import { sendPost, sendWithIdempotencyKey } from "./http.js";
import { refreshPage } from "./page.js";
import { showToast } from "./toast.js";

const formHandlers = new Map();
const attemptIds = new WeakMap();
let latestAttemptId = 0;

// Registers `handler(form, submitter)` for forms with `data-then` equal to `name`. It calls `postForm`.
export function registerFormHandler(name, handler) {
  formHandlers.set(name, handler);
}

// Returns the non-empty fields by name. Number inputs give numbers, and checkboxes give `true`.
export function getFormValues(form, submitter) {
  const convertValue = (name, value) => ({ number: Number(value), checkbox: true })[form.elements[name].type] ?? value;
  const entries = [...new FormData(form, submitter)].filter(([, value]) => value !== "");
  return Object.fromEntries(entries.map(([name, value]) => [name, convertValue(name, value)]));
}

// Runs `action` unless the form is busy. An error is shown in the form's `.error-message`, and typed text is kept.
export async function runFormAction(form, action) {
  if (form.ariaBusy) return;
  const errorOutput = findElement(".error-message", form);
  errorOutput?.replaceChildren();
  form.ariaBusy = true;
  try {
    await action();
  } catch (error) {
    if (errorOutput) errorOutput.textContent = error.message;
    else showToast(error.message);
    await refreshPage();
  } finally {
    form.ariaBusy = null;
  }
}

// `required` accepts a value of only white space.
function rejectBlankFields(form) {
  const field = findElements("textarea[required]", form).find((element) => element.value.trim() === "");
  if (!field) return;
  field.focus();
  throw new Error(`The ${field.name} must contain more than white space.`);
}

// Posts the form's values, `extraValues` and an idempotency key. On success, resets and closes the form's dialog.
export async function postForm(form, submitter, extraValues = {}) {
  if (!submitter?.formNoValidate) rejectBlankFields(form);
  const { if_version: version, ...values } = { ...getFormValues(form, submitter), ...extraValues };
  if (!attemptIds.has(form)) startAttempt(form);
  // Excludes the version, which a request whose response was lost has already advanced.
  const fingerprint = JSON.stringify([attemptIds.get(form), values]);
  const response = await sendWithIdempotencyKey(fingerprint, (key) => {
    return sendPost(form.dataset.post, JSON.stringify({ ...values, key, if_version: version && Number(version) }));
  });
  const dialog = form.closest("dialog");
  if (dialog) form.reset();
  dialog?.close();
  return response;
}

// An idempotency key is never reused by a form that has been rendered anew, or whose dialog was opened again.
function startAttempt(form) {
  latestAttemptId += 1;
  attemptIds.set(form, latestAttemptId);
}

registerFormHandler("refresh", async (form, submitter) => {
  const sentTexts = findElements("textarea", form).map((field) => [field, field.value]);
  await postForm(form, submitter);
  for (const [field, text] of sentTexts) removeSentText(field, text);
  await refreshPage();
});

// Keeps what was typed while the request was in flight.
export function removeSentText(field, sentText) {
  if (field.value.startsWith(sentText)) field.value = field.value.slice(sentText.length);
}

delegateEvent("dialogopen", "dialog", (dialog) => startAttempt(findElement("form", dialog)));
delegateEvent("submit", "form[data-post]", (form, event) => {
  event.preventDefault();
  const handler = formHandlers.get(form.dataset.then ?? "refresh");
  runFormAction(form, () => handler(form, event.submitter));
});
delegateEvent("input", "form[data-post]", (form) => findElement(".error-message", form)?.replaceChildren());
