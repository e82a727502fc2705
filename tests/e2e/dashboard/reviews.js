// Helpers for the tests that run against `shop.rs`.

import { callApi, getButton, submitForReview, waitForText } from "./harness.js";

export const decideReview = (review, decision, user) => callApi(`/approvals/${review.id}/decision`, decision, user);
export const getCall = async (review) => (await callApi(`/tasks/${review.task}`)).calls.at(-1);
export const isOpen = async (review) => (await getCall(review)).request === review.id;
export const getReason = (page) => page.locator("#reason").inputValue();
export const getFocusedId = (page) => page.evaluate(() => document.activeElement.id);

export async function closeAllReviews() {
  for (const review of (await callApi("/approvals?limit=1000")).items) {
    await decideReview(review, { verdict: review.kind === "doubt" ? "done" : "reject" });
  }
}

// Submits the prompts in order, opens the first one's review in `page`, and returns the reviews.
export async function openReviews(page, ...prompts) {
  const reviews = [];
  for (const prompt of prompts) reviews.push(await submitForReview(prompt));
  await page.goto(`/inbox/${reviews[0].id}`);
  return reviews;
}

export const waitForReview = (page, text) => waitForText(page, "#headline", text);
export const waitForEnabled = (page, name) => getButton(page, name).click({ trial: true });
