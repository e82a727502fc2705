// The form that previews and starts a batch. Start is enabled only while the preview matches the file and its options.

import { createElement, delegateEvent, findElement } from "./dom.js";
import { getFormValues, runFormAction } from "./forms.js";
import { sendPost, sendWithIdempotencyKey } from "./http.js";
import { showToastOnNextPage } from "./toast.js";

const PREVIEW_OPTIONS = ["agent", "key_column", "economy", "again", "dry_run"];
const BATCH_ID_PATTERN = /batch_[0-9a-f]{24}/;
// The API ends a conflict with an earlier submission with advice for the command line.
const COMMAND_LINE_ADVICE_PATTERN = /; [^;]*--.*$/;
const BUDGET_OR_LIMIT_PATTERN = /--(budget|limit)\b/;
const EARLIER_BATCH_ADVICE = "Open the earlier batch to change its budget or limit.";
const REPEAT_ADVICE =
  "To run the rows again, which repeats their writes, tick “Run rows even if they were submitted before” under More options.";

// The file and options of the preview that is shown or loading; undefined if there is none.
let currentPreview;

const getFile = (form) => findElement("[type=file]", form).files[0];
const describeFile = (file) => [file.name, file.size, file.lastModified];

// A browser refuses to read a file that changed after it was chosen, and `fetch` reports that as a network error.
async function checkFileIsUnchanged(form) {
  const file = getFile(form);
  try {
    await file.slice(0, 1).arrayBuffer();
  } catch {
    findElement("[type=file]", form).value = "";
    clearPreview("Choose the file again to see its preview.");
    throw new Error(`${file.name} was changed or moved after you chose it. Choose it again.`);
  }
}

async function uploadFile(form, path, extraValues = {}) {
  await checkFileIsUnchanged(form);
  const file = getFile(form);
  return sendPost(
    `${path}?${new URLSearchParams({ ...getFormValues(form), ...extraValues, filename: file.name })}`,
    file,
  );
}

// The remedy that repeats no write comes first.
function replaceCommandLineAdvice(message) {
  const advice = BUDGET_OR_LIMIT_PATTERN.test(message) ? `${EARLIER_BATCH_ADVICE} ${REPEAT_ADVICE}` : REPEAT_ADVICE;
  return message.replace(COMMAND_LINE_ADVICE_PATTERN, `. ${advice}`).replace(/--(?=[a-z])/g, "");
}

function showError(form, error) {
  const output = findElement(".error-message", form);
  const isConflict = error.cause?.status === 409;
  output.textContent = isConflict ? replaceCommandLineAdvice(error.message) : error.message;
  const batchId = isConflict && error.cause.detail.match(BATCH_ID_PATTERN)?.[0];
  if (batchId) {
    const link = createElement("a", "Open the earlier batch");
    link.href = `/batches/${batchId}`;
    output.append(" ", link);
  }
  output.scrollIntoView({ block: "nearest" });
}

function clearPreview(message) {
  currentPreview = undefined;
  findElement("#start").disabled = true;
  findElement("#preview").replaceChildren(createElement("p", message));
}

async function updatePreview(form) {
  const file = getFile(form);
  if (!file) {
    if (currentPreview) clearPreview("Choose a file to see its preview.");
    return;
  }
  const values = getFormValues(form);
  const options = JSON.stringify(PREVIEW_OPTIONS.map((name) => values[name]));
  if (currentPreview?.file === file && currentPreview.options === options) return;

  clearPreview("Reading the file…");
  findElement(".error-message", form).replaceChildren();
  const preview = { file, options };
  currentPreview = preview;
  try {
    const html = await (await uploadFile(form, "/batches/preview")).text();
    if (currentPreview !== preview) return;
    findElement("#preview").innerHTML = html;
    findElement("#start").disabled = false;
  } catch (error) {
    // A newer preview has superseded this one.
    if (currentPreview && currentPreview !== preview) return;
    clearPreview("Nothing was submitted.");
    showError(form, error);
  }
}

async function startBatch(form) {
  const fingerprint = JSON.stringify([describeFile(getFile(form)), getFormValues(form)]);
  const batch = await sendWithIdempotencyKey(fingerprint, async (key) => {
    return (await uploadFile(form, "/ui/v1/batches/upload", { key })).json();
  });
  // The page stays interactive until the next one loads, and a further click would have a new idempotency key.
  findElement("#start").disabled = true;
  if (batch.existing) showToastOnNextPage("These rows were submitted before. This is the batch that they made.");
  location.assign(`/batches/${batch.id}`);
}

delegateEvent("change", "#upload", updatePreview);

// Choosing the same path again, as after editing the file, fires `cancel` and not `change`.
delegateEvent("cancel", "#upload", updatePreview);

// Enter in a field would submit the form, and start a batch whose options are half filled in.
delegateEvent("keydown", "#upload input:not([type=file])", (field, event) => {
  if (event.key !== "Enter" || event.isComposing) return;
  event.preventDefault();
  if (field.reportValidity()) updatePreview(field.form);
});

delegateEvent("submit", "#upload", (form, event) => {
  event.preventDefault();
  runFormAction(form, () => startBatch(form).catch((error) => showError(form, error)));
});

// After Back, the browser may restore the chosen file without a `change` event.
window.addEventListener("pageshow", () => {
  const form = findElement("#upload");
  if (!form) return;
  currentPreview = undefined;
  updatePreview(form);
});
