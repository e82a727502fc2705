// Submits the decision on one review, then advances to the next.

import { delegateEvent, findElement } from "./dom.js";
import { postForm, registerFormHandler, removeSentText } from "./forms.js";
import { discardDraft, findAdjacentRow, showRow } from "./inbox.js";
import { isNavigating, refreshPage } from "./page.js";
import { showToast } from "./toast.js";

// A review that is being decided or left takes no further decision.
const isLeaving = (review) => isNavigating() || findElement("form[aria-busy]", review) !== null;

export async function submitDecision(form, submitter, extraValues) {
  if (isNavigating()) return;
  // Captured now, because another review may be on the page when the response arrives.
  const review = form.closest(".request");
  const headline = findElement("#headline").textContent;
  const reasonField = findElement("#reason");
  const sentReason = reasonField.value;

  const response = await postForm(form, submitter, extraValues).catch((error) => {
    if (!review.isConnected || isNavigating()) showToast(`${headline}: ${error.message}`);
    throw error;
  });
  const { open } = await response.json();
  const outcome = submitter?.dataset.done ?? form.dataset.done;
  showToast(open ? `Signed: ${headline}. It needs another signature.` : `${outcome}: ${headline}`);
  removeSentText(reasonField, sentReason);
  if (review.isConnected && !isNavigating()) await showRow(findAdjacentRow(1) ?? findAdjacentRow(-1), "");
  else discardDraft(review.id);
  if (review.isConnected) await refreshPage();
}

registerFormHandler("decision", submitDecision);
registerFormHandler("resend", (form, submitter) => {
  return submitDecision(form, submitter, { reason: findElement("#reason").value });
});
delegateEvent("dialogopen", ".request", (review, event) => {
  if (isLeaving(review)) event.preventDefault();
});
