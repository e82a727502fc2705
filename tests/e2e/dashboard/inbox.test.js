// What the inbox shows about open and closed reviews.

import assert from "node:assert/strict";
import { beforeEach, test } from "node:test";
import {
  auditPage,
  callApi,
  clickButton,
  signIn,
  submitForReview,
  waitForEnd,
  waitForText,
  waitUntil,
} from "./harness.js";
import { closeAllReviews, decideReview, isOpen, openReviews, waitForReview } from "./reviews.js";

const page = await signIn("approver");

beforeEach(closeAllReviews);

test("a review shows the whole conversation", async () => {
  const { id } = await callApi("/tasks", { prompt: "ask A-1" });
  await waitForEnd(id);
  await callApi(`/tasks/${id}/reply`, { text: "Yes please cancel it" });
  await page.goto("/inbox");
  await waitForReview(page, "Refund 49.90 EUR on A-1");
  const messages = await page.locator("#messages blockquote").allTextContents();
  assert.deepEqual(messages, ["ask A-1", "Shall I cancel order A-1?", "Yes please cancel it"]);
  await waitForText(page, "#requests li", "ask A-1");
  await auditPage(page, "conversation");
});

test("an edit that breaks `once` is refused with its cause", async () => {
  const paid = await submitForReview("refund B-1");
  await decideReview(paid, { verdict: "approve" });
  await waitForEnd(paid.task);
  const [review] = await openReviews(page, "refund B-2");
  await clickButton(page, "Edit");
  await page.locator("#edit").getByLabel("order").fill("B-1");
  await clickButton(page, "Approve with changes");
  await waitForText(page, "#edit .error-message", /The edit was not taken.*only once/);
  assert.ok(await isOpen(review));
});

test("a closed review and its row show what ran, how it ended and who decided", async () => {
  const [review] = await openReviews(page, "refund FAIL-1", "refund C-2");
  await decideReview(review, { verdict: "approve", input: { order: "FAIL-1", amount: 20 }, reason: "Only the lid" });
  await waitForText(page, "#verdict", /The call failed.*Edited and approved by admin.*Only the lid/s);
  await waitForReview(page, "Refund 20.00 EUR on FAIL-1");
  await waitForText(page, "#review-details", /What ran:.*20.*The agent proposed this.*49\.9.*the card has expired/s);
  await waitForText(page, `#row-${review.id}`, /Refund 20\.00 EUR.*Edited and approved by admin.*failed/s);
  await auditPage(page, "closed-failed");
});

test("the row of one's own approval shows that the call failed", async () => {
  const [review] = await openReviews(page, "refund FAIL-2", "refund D-2");
  await clickButton(page, "Approve");
  await waitForReview(page, "D-2");
  await waitForText(page, `#row-${review.id}`, /Approved by approver.*failed/s);
});

test("a review whose successor was rejected reads as rejected", async () => {
  const [review] = await openReviews(page, "wire now");
  const { open } = await decideReview(review, { verdict: "approve", input: { amount: 5 } });
  await waitForText(page, "#verdict", "The call needs another approval");
  await decideReview({ id: open }, { verdict: "reject", reason: "Wrong account" }, "second_approver");
  await waitForText(page, "#verdict", /was rejected.*Edited and approved by admin.*Rejected by second_approver/s);
  await waitForText(page, "#review-details", "What did not run");
  await waitForText(page, `#row-${review.id}`, "then rejected by second_approver");
});

test("in-doubt writes are headed by their summaries", async () => {
  await openReviews(page, "ship ana", "ship rui");
  const headlines = await page.locator("#requests strong").allTextContents();
  assert.deepEqual(headlines, ["Ship a parcel to ana", "Ship a parcel to rui"]);
});

test("a bulk decision lists each review that it did not decide", async () => {
  const [first, second] = await openReviews(page, "refund E-1", "refund E-2", "refund E-3");
  await page.getByLabel("Select all shown").check();
  await clickButton(page, "Approve…");
  await decideReview(first, { verdict: "reject" });
  await callApi(`/tasks/${second.task}/cancel`, {});
  await clickButton(page, "Approve them");
  await waitForText(page, "#toast", "Approved 1 request. 2 not taken.");
  await waitForText(page, "#refusals", /E-1.*rejected by admin.*E-2.*task was stopped/s);
  await auditPage(page, "bulk-refusals");
  await clickButton(page, "Dismiss");
  await page.locator("#refusals").waitFor({ state: "hidden" });
});

test("an emptied second page leads back to the open reviews", async () => {
  await callApi("/batches", { tasks: Array.from({ length: 41 }, (_, index) => ({ prompt: `refund F-${index}` })) });
  await waitUntil(async () => (await callApi("/approvals")).items.length === 41);
  await page.goto("/inbox");
  await page.getByRole("link", { name: "Next page" }).click();
  await page.waitForURL(/after=/);
  await clickButton(page, "Approve");
  await waitUntil(async () => (await page.locator("#requests li:not([data-closed])").count()) === 40);
  assert.equal(await page.getByText("Nothing to approve").count(), 0);
});

test("only deceptive characters are escaped, and an edit preserves the others", async () => {
  const body = "Total:\t49,90\u00a0€\r\nFamily 👨\u200d👩\u200d👧\nمی\u200cخواهم";
  const [review] = await openReviews(page, `mail ${body}`, "mail Open \u202egnp.exe\nnow");
  assert.equal(await page.locator(".email > p").first().textContent(), body.replace("\r", ""));
  await auditPage(page, "email-unicode");
  await clickButton(page, "Edit");
  await page.locator("#edit").getByLabel("subject").fill("Your refund");
  await clickButton(page, "Approve with changes");
  assert.equal((await waitForEnd(review.task)).calls[0].input.body, body);
  await waitForText(page, ".email > p", String.raw`Open \u202egnp.exe`);
});
