// Navigation between the reviews in the inbox, which keeps each review's unsent reason.

import { delegateEvent, findElement, findElements, isTextField } from "./dom.js";
import { getSourceUrl, navigateTo } from "./page.js";

// Unsent reasons by review id.
const drafts = new Map();

export const getCurrentRow = () => findElement("#requests li:has([aria-current])");
export const getCurrentReviewId = () => findElement(".request")?.id;
export const discardDraft = (reviewId) => drafts.delete(reviewId);

// Returns the nearest open row after (`direction` 1) or before (`direction` -1) the current one.
export function findAdjacentRow(direction) {
  const rows = findElements("#requests li");
  if (direction < 0) rows.reverse();
  return rows.slice(rows.indexOf(getCurrentRow()) + 1).find((row) => !row.hasAttribute("data-closed"));
}

// Shows the review of `row`, or the list if `row` is undefined. `draft` is the reason that belongs to the current
// review. Text typed after it while the next review loads moves there, and so does the focus.
export async function showRow(row, draft = findElement("#reason")?.value ?? "") {
  const url = row ? findElement("a", row).href : `/inbox${new URL(getSourceUrl(), location).search}`;
  let typeAhead = null;
  const isLoaded = await navigateTo(url, (rendered) => {
    const field = findElement("#reason");
    if (field?.matches(":focus")) {
      if (!findElement("#reason", rendered)) return false;
      typeAhead = field.value.startsWith(draft) ? field.value.slice(draft.length) : field.value;
    }
    drafts.set(getCurrentReviewId(), draft);
    return true;
  });
  if (!isLoaded) return;

  findElement("#inbox").dataset.view = row || typeAhead !== null ? "request" : "list";
  getCurrentRow()?.scrollIntoView({ block: "nearest" });
  const field = findElement("#reason");
  if (field) field.value = (drafts.get(getCurrentReviewId()) ?? "") + (typeAhead ?? "");
  if (typeAhead !== null) field.focus();
  else if (!isTextField(document.activeElement)) findElement("#headline")?.focus();
}

delegateEvent("click", "#requests a", (link, event) => {
  if (event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  showRow(link.closest("li"));
});
