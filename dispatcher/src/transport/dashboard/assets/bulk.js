// Selects several reviews and decides them together.

import { createElement, delegateEvent, findElement, findElements } from "./dom.js";
import { formatCount } from "./format.js";
import { postForm, registerFormHandler } from "./forms.js";
import { formatProblem } from "./http.js";
import { showRow } from "./inbox.js";
import { addRenderListener } from "./page.js";
import { showToast } from "./toast.js";

const getCheckboxes = () => findElements("#requests input:enabled");
const getSelection = () => findElements("#requests input:checked");

function updateSelectionControls() {
  const selectAll = findElement("#all");
  if (!selectAll) return;
  const selectedCount = getSelection().length;
  for (const button of findElements("#bulk-actions button")) button.disabled = selectedCount === 0;
  selectAll.checked = selectedCount > 0 && selectedCount === getCheckboxes().length;
  selectAll.indeterminate = selectedCount > 0 && !selectAll.checked;
}

// The dialog holds a snapshot of the selection, and exactly that is submitted.
function copySelection(dialog) {
  const items = getSelection().map((checkbox) => {
    const item = createElement("li", findElement("strong", checkbox.parentNode).textContent);
    item.dataset.id = checkbox.value;
    return item;
  });
  findElement("ul", dialog).replaceChildren(...items);
  findElement("[data-count]", dialog).textContent = formatCount(items.length, "request");
}

// Lists each refused decision with its cause, until the report is dismissed or replaced.
function reportRefusals(refusals, headlines) {
  const report = findElement("#refusals");
  const items = refusals.map(({ id, problem }) => {
    const link = createElement("a", headlines.get(id));
    link.href = `/inbox/${id}`;
    return createElement("li", link, createElement("p", formatProblem(problem)));
  });
  findElement("h2", report).textContent = `${formatCount(items.length, "decision")} not taken`;
  findElement("ul", report).replaceChildren(...items);
  report.hidden = items.length === 0;
}

registerFormHandler("bulk", async (form, submitter) => {
  const headlines = new Map(findElements("li", form).map((item) => [item.dataset.id, item.textContent]));
  const response = await postForm(form, submitter, { ids: [...headlines.keys()] });
  const { accepted = [], refused = [] } = Object.groupBy(await response.json(), (result) => {
    return result.problem ? "refused" : "accepted";
  });
  const closed = accepted.filter((result) => !result.open);
  for (const { id } of closed) document.getElementById(`row-${id}`)?.remove();
  for (const checkbox of getSelection()) checkbox.checked = false;
  const signedCount = accepted.length - closed.length;
  const summary = [`${form.dataset.done} ${formatCount(closed.length, "request")}.`];
  if (signedCount) summary.push(`Signed ${signedCount}, where another signature is needed.`);
  if (refused.length) summary.push(`${refused.length} not taken.`);
  showToast(summary.join(" "));
  reportRefusals(refused, headlines);
  await showRow();
});

delegateEvent("click", "#refusals button", () => reportRefusals([]));
delegateEvent("change", "#all", (selectAll) => {
  for (const checkbox of getCheckboxes()) checkbox.checked = selectAll.checked;
});
delegateEvent("change", "#queue input", updateSelectionControls);
delegateEvent("dialogopen", "dialog:has([data-count])", copySelection);
addRenderListener(updateSelectionControls);
