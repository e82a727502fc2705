// Input at human speed, under latency and beside a second user must never cause an action that was not intended.

import assert from "node:assert/strict";
import { beforeEach, test } from "node:test";
import {
  auditPage,
  callApi,
  clickButton,
  doubleClickButton,
  dropNextResponse,
  getButton,
  holdResponses,
  pressKeys,
  signIn,
  submitForReview,
  typeText,
  waitForEnd,
  waitForText,
  waitUntil,
} from "./harness.js";
import {
  closeAllReviews,
  decideReview,
  getCall,
  getFocusedId,
  getReason,
  isOpen,
  openReviews,
  waitForEnabled,
  waitForReview,
} from "./reviews.js";

const approver = await signIn("approver");
const admin = await signIn("admin");

// The path and body of each POST that the pages send.
const posts = [];
for (const page of [approver, admin]) {
  page.on("request", (request) => {
    if (request.method() === "POST") posts.push({ path: new URL(request.url()).pathname, ...request.postDataJSON() });
  });
}

// Returns once the page has handled all earlier input, and a POST that it caused has been recorded.
const flushInput = (page) => page.evaluate(() => fetch("/ui/v1/status").then(() => {}));

beforeEach(async () => {
  for (const page of [approver, admin]) {
    await page.unrouteAll({ behavior: "ignoreErrors" });
    await page.goto("about:blank");
  }
  await closeAllReviews();
  posts.length = 0;
});

test("a reason keeps its focus and text when a colleague decides first", async () => {
  const [first] = await openReviews(approver, "refund A-1", "refund A-2");
  await pressKeys(approver, "r");
  await typeText(approver, "This is ");
  await decideReview(first, { verdict: "approve" });
  await waitForText(approver, "#verdict", "Approved by admin");
  await typeText(approver, "just a duplicate");
  assert.equal(await getReason(approver), "This is just a duplicate");
  assert.equal(await getFocusedId(approver), "reason");
  await pressKeys(approver, "Tab", "Enter");
  await flushInput(approver);
  assert.deepEqual(posts, []);
});

test("text typed outside a field decides nothing, even when Enter follows", async () => {
  await openReviews(approver, "refund B-1", "refund B-2");
  for (const text of ["not a valid claim", "a ", "ja  a ", "this is Ana", "a b"]) {
    await pressKeys(approver, "Escape");
    await typeText(approver, text);
    await pressKeys(approver, "Enter");
  }
  await getButton(approver, "Approve").focus();
  await pressKeys(approver, "Space");
  await flushInput(approver);
  assert.deepEqual(posts, []);
});

test("R works straight after a decision", async () => {
  const [, second] = await openReviews(approver, "refund C-1", "refund C-2");
  await pressKeys(approver, "a", "Enter");
  await waitForReview(approver, "C-2");
  await typeText(approver, "rnot a valid claim");
  await pressKeys(approver, "Tab", "Enter");
  assert.match((await waitForEnd(second.task)).calls[0].result, /Their reason: not a valid claim$/);
});

test("a reason typed during a slow save moves to the next review", async () => {
  const [first, second] = await openReviews(approver, "refund D-1", "refund D-2");
  const releaseResponses = await holdResponses(approver, "**/decision");
  await typeText(approver, "rtoo late");
  await pressKeys(approver, "Tab", "Enter");
  await typeText(approver, "rnot a va");
  releaseResponses();
  await waitForReview(approver, "D-2");
  await typeText(approver, "lid claim");
  assert.equal(await getReason(approver), "not a valid claim");
  assert.match((await getCall(first)).result, /Their reason: too late$/);
  assert.ok(await isOpen(second));
});

test("a review that is being left takes no decision, and keeps its draft", async () => {
  const [, second] = await openReviews(approver, "refund E-1", "refund E-2");
  await typeText(approver, "rdraft");
  const releaseResponses = await holdResponses(approver, `**/inbox/${second.id}`);
  await pressKeys(approver, "Escape", "j", "a", "Enter");
  releaseResponses();
  await waitForReview(approver, "E-2");
  assert.deepEqual(posts, []);
  assert.equal(await getReason(approver), "");
  await pressKeys(approver, "k");
  await waitForReview(approver, "E-1");
  assert.equal(await getReason(approver), "draft");
});

test("moving on during a slow save announces the review that was decided", async () => {
  await openReviews(approver, "refund F-1", "refund F-2", "refund F-3");
  const releaseResponses = await holdResponses(approver, "**/decision");
  await pressKeys(approver, "a", "Enter", "j");
  await waitForReview(approver, "F-2");
  releaseResponses();
  await waitForText(approver, "#toast", "Approved: Refund 49.90 EUR on F-1");
  await waitForText(approver, "#requests li", "Approved by approver");
  assert.match(await approver.locator("#headline").textContent(), /F-2/);
});

test("the reject keys never resend an in-doubt write, and a resend is confirmed", async () => {
  const [first] = await openReviews(approver, "ship ana", "ship rui");
  await waitForEnabled(approver, "It did not happen");
  await typeText(approver, "rnot shipped");
  await pressKeys(approver, "Tab", "Enter");
  assert.equal((await waitForEnd(first.task)).calls[0].outcome, "error");

  await waitForReview(approver, "Ship a parcel to rui");
  await waitForEnabled(approver, "Send it again…");
  await getButton(approver, "Send it again…").focus();
  await approver.keyboard.down("Enter");
  await approver.keyboard.down("Enter");
  await approver.keyboard.up("Enter");
  await auditPage(approver, "resend");
  assert.deepEqual(
    posts.map((post) => post.verdict),
    ["failed"],
  );
  await clickButton(approver, "Send it again");
  await waitForText(approver, "#toast", "Sent again: Ship a parcel to rui");
  await waitUntil(async () => (await callApi("/approvals")).items.length === 1);
});

test("a double click does not reach the button that replaces the first", async () => {
  const [, second] = await openReviews(approver, "refund G-1", "refund G-2");
  await doubleClickButton(approver, "Approve", () => waitForReview(approver, "G-2"));

  await admin.goto(`/tasks/${second.task}`);
  await doubleClickButton(admin, "Pause", () => getButton(admin, "Resume").waitFor());

  for (const tool of ["mail", "wire"]) await callApi("/pause", { tool });
  await getButton(admin, "Resume mail").waitFor();
  await doubleClickButton(admin, "Resume wire", () => getButton(admin, "Resume wire").waitFor({ state: "detached" }));
  await flushInput(admin);
  assert.deepEqual(
    posts.map(({ path }) => path.split("/").at(-1)),
    ["decision", "pause", "resume"],
  );
  assert.ok(posts.every((post) => post.key));
  await callApi("/resume", { tool: "mail" });
});

test("a button that appears under the pointer ignores it at first", async () => {
  const review = await submitForReview("refund H-1");
  await admin.goto(`/tasks/${review.task}`);
  await getButton(admin, "Pause").hover();
  await getButton(admin, "Pause").focus();
  // Read in the page at the moment of the change, so that the result does not depend on the test's speed.
  const pointerEvents = admin.evaluate(async () => {
    const commands = document.querySelector("#commands");
    await new Promise((resolve) => new MutationObserver(resolve).observe(commands, { childList: true }));
    return getComputedStyle(commands.querySelector("button")).pointerEvents;
  });
  await callApi(`/tasks/${review.task}/pause`, {});
  assert.equal(await pointerEvents, "none");
  await pressKeys(admin, "Enter");
  await flushInput(admin);
  assert.deepEqual(posts, []);
});

test("a reply whose response was lost runs once when it is sent again", async () => {
  const { id } = await callApi("/tasks", { prompt: "hello there" });
  await waitForEnd(id);
  await admin.goto(`/tasks/${id}`);
  await dropNextResponse(admin, "**/reply");
  await admin.getByLabel("Reply").fill("Thank you");
  await clickButton(admin, "Reply");
  await waitForText(admin, "#reply .error-message", "The connection is lost");
  await waitForText(admin, "#steps", /Thank you.*Done/s);
  await clickButton(admin, "Reply");
  await waitUntil(async () => (await admin.getByLabel("Reply").inputValue()) === "");
  assert.equal(posts.length, 2);
  const { messages } = await callApi(`/tasks/${id}`);
  assert.equal(messages.filter((message) => message.text === "Thank you").length, 1);
});

test("an edit whose response was lost succeeds when it is sent again", async () => {
  await openReviews(approver, "refund I-1");
  await dropNextResponse(approver, "**/decision");
  await clickButton(approver, "Edit");
  await approver.getByLabel("amount").fill("10");
  await clickButton(approver, "Approve with changes");
  await waitForText(approver, "#edit .error-message", "The connection is lost");
  await clickButton(approver, "Approve with changes");
  await waitForText(approver, "#toast", "Edited and approved");
});

test("a stale Retry dialog cannot undo a colleague's cancel", async () => {
  const review = await submitForReview("refund J-1");
  const path = `/tasks/${review.task}`;
  await callApi(`${path}/cancel`, {});
  await admin.goto(path);
  await clickButton(admin, "Retry…");
  await callApi(`${path}/retry`, {});
  await callApi(`${path}/cancel`, { reason: "Fraud" });
  await waitForText(admin, "#steps", "Fraud");
  await clickButton(admin, "Retry the task");
  await waitForText(admin, "#retry .error-message", /changed/);
  assert.equal((await callApi(path)).state, "cancelled");
});

test("Back restores no tick, reason, edit or filter", async () => {
  const [first] = await openReviews(admin, "refund K-1", "refund K-2", "refund K-3");
  await admin.goto("/inbox");
  await admin.locator("#requests input").first().check();
  await admin.locator("#reason").fill("Only for K-1");
  await clickButton(admin, "Edit");
  await admin.getByLabel("amount").fill("1");
  await clickButton(admin, "Go back");
  await admin.getByLabel("Tool", { exact: true }).selectOption("refund");
  await admin.waitForURL("/inbox?tool=refund");
  await decideReview(first, { verdict: "reject" });
  await admin.goBack();
  await waitForReview(admin, "K-2");
  await flushInput(admin);
  assert.equal(await admin.locator("#requests input:checked").count(), 0);
  assert.equal(await getReason(admin), "");
  assert.equal(await admin.getByLabel("amount").inputValue(), "49.9");
  assert.equal(await admin.getByLabel("Tool", { exact: true }).inputValue(), "");
});

test("a tab never acts as a user other than the one it shows", async () => {
  const firstTab = await signIn("second_approver");
  const [review] = await openReviews(firstTab, "refund L-1");
  await firstTab.context().clearCookies();
  await signIn("admin", firstTab.context());
  await firstTab.bringToFront();
  await clickButton(firstTab, "Approve");
  await waitForText(firstTab, "#decision-error", "now signed in as admin");
  await waitForText(firstTab, "#connection", "Another user has signed in");
  assert.ok(await isOpen(review));
  await firstTab.context().close();
});

test("Enter in a one-line edit field adds no line break, and decides nothing", async () => {
  const [review] = await openReviews(approver, "refund M-1");
  await pressKeys(approver, "e", "End");
  await typeText(approver, "0");
  await pressKeys(approver, "Enter");
  await flushInput(approver);
  assert.deepEqual(posts, []);
  await pressKeys(approver, "Enter");
  assert.equal((await waitForEnd(review.task)).calls[0].input.order, "M-10");
});

test("a reason of white space is refused", async () => {
  await openReviews(approver, "refund N-1");
  await typeText(approver, "r   ");
  await pressKeys(approver, "Tab", "Enter");
  await waitForText(approver, "#decision-error", "The reason must contain more than white space");
  assert.deepEqual(posts, []);
});
