// The dashboard's main workflows. `browser.rs` starts the server and runs this file; each test depends on earlier ones.

import assert from "node:assert/strict";
import { readFile } from "node:fs/promises";
import { test } from "node:test";
import {
  auditPage,
  callApi,
  clickButton,
  getToken,
  openPage,
  submitForReview,
  waitForEnd,
  waitForText,
  waitUntil,
} from "./harness.js";

const admin = await openPage();
const approver = await openPage();
const listRowTitles = (page) => page.locator("#requests li strong").allTextContents();
const createCsvFile = (name, text) => ({ name, mimeType: "text/csv", buffer: Buffer.from(text) });

test("signing in leads to the page that was asked for", async () => {
  await admin.goto("/tasks?state=failed");
  await admin.getByLabel("Token").fill("not the token of anybody at all");
  await clickButton(admin, "Sign in");
  await waitForText(admin, ".error-message", "The token is not that of any user");
  await auditPage(admin, "sign-in");
  await admin.getByLabel("Token").fill(` ${getToken("admin")} `);
  await clickButton(admin, "Sign in");
  await waitForText(admin, "main", "No task matches");
  assert.equal(await admin.evaluate(() => document.cookie), "");
});

test("a link signs in, and leaves no token behind", async () => {
  await approver.goto(`/inbox#token=${getToken("approver")}`);
  await waitForText(approver, "main", "Nothing to approve");
  assert.equal(new URL(approver.url()).hash, "");
  await auditPage(approver, "inbox-empty");
});

test("new reviews appear without changing focus, typed text or row positions", async () => {
  await submitForReview("refund A-1");
  await waitForText(approver, "#headline", "Refund 80 EUR on A-1");
  await approver.locator("#reason").fill("Half a thou");
  const initialBox = await approver.locator("#requests li").boundingBox();
  await submitForReview("refund A-2");
  await submitForReview("refund A-3");
  await waitForText(approver, "#requests", "A-3");
  await approver.keyboard.type("ght");
  assert.equal(await approver.locator("#reason").inputValue(), "Half a thought");
  assert.deepEqual(await approver.locator("#requests li").first().boundingBox(), initialBox);
  assert.match(await approver.title(), /^\(3\)/);
  await waitForText(approver, ".request", "Approval is needed when input.amount > 20");
  await auditPage(approver, "inbox");
});

test("the keyboard alone approves, edits and rejects, focusing the next review each time", async () => {
  const { keyboard } = approver;
  const [, , third] = (await callApi("/approvals")).items;
  const waitForFocusedReview = async (order) => {
    await waitForText(approver, "#headline:focus", order);
  };
  for (const key of ["Escape", "j"]) await keyboard.press(key);
  await waitForFocusedReview("A-2");
  await keyboard.press("k");
  await waitForFocusedReview("A-1");
  for (const key of ["a", "Enter"]) await keyboard.press(key);
  await waitForFocusedReview("A-2");

  await keyboard.press("e");
  for (const key of ["Tab", "Control+a", "9", "0", "0", "Tab", "Tab"]) await keyboard.press(key);
  await keyboard.type('Half of "it"');
  for (const key of ["Tab", "Enter"]) await keyboard.press(key);
  await waitForText(approver, "#edit .error-message", "The edit was not taken");
  await approver.getByLabel("amount").fill("45.50");
  assert.deepEqual(await approver.locator("#changes :is(del, ins)").allTextContents(), [
    "80",
    "45.50",
    "",
    'Half of "it"',
  ]);
  await auditPage(approver, "edit");
  await approver.getByLabel("Note for the audit log").press("Enter");
  await waitForFocusedReview("A-3");

  await keyboard.press("r");
  await keyboard.type("Too late, jk");
  for (const key of ["Tab", "Enter"]) await keyboard.press(key);
  await waitForText(approver, "main", "Nothing to approve");
  assert.match((await waitForEnd(third.task)).calls[1].result, /Their reason: Too late, jk$/);
});

test("of two approvers racing one wins, and the other is told who", async () => {
  const { id } = await submitForReview("refund B-1");
  for (const page of [admin, approver]) await page.goto(`/inbox/${id}`);
  await clickButton(approver, "Live");
  await approver.locator("#reason").fill("Looks wrong");
  await clickButton(admin, "Approve");
  await waitForText(admin, "main", "Nothing to approve");
  await clickButton(approver, "Reject");
  await waitForText(approver, "#decision-error", "is closed");
  await waitForText(approver, "#verdict", "Approved by admin");
  assert.equal(await approver.locator("#reason").inputValue(), "Looks wrong");
  assert.ok(await approver.getByRole("button", { name: "Approve", exact: true }).isDisabled());
  assert.deepEqual(await listRowTitles(approver), ["Refund 80 EUR on B-1"]);
  await auditPage(approver, "closed");
  await clickButton(approver, "Live");
});

test("a second signature takes a second person", async () => {
  const { id, task } = await submitForReview("close_account ana");
  await approver.goto(`/inbox/${id}`);
  await clickButton(approver, "Approve");
  await waitForText(approver, "#verdict", "approver has already approved");
  await admin.goto(`/inbox/${id}`);
  await waitForText(admin, ".request", "Signed by approver");
  await clickButton(admin, "Approve");
  assert.deepEqual((await waitForEnd(task)).calls[1].approvers, ["approver", "admin"]);
});

test("a bulk decision applies only to the selected reviews", async () => {
  for (const ticket of ["refund C-1", "mail Dear Ana,\n\nYour kettle is on its way.", "refund C-2"])
    await submitForReview(ticket);
  await approver.goto("/inbox");
  await approver.getByLabel("Tool", { exact: true }).selectOption("refund");
  await approver.waitForURL("/inbox?tool=refund");
  await approver.getByLabel("Select all shown").check();
  await clickButton(approver, "Approve…");
  await waitForText(approver, "dialog[open]", "Approve 2 requests?");
  await submitForReview("refund C-3");
  await waitForText(approver, "#requests", "C-3");
  await auditPage(approver, "many");
  await clickButton(approver, "Approve them");
  await waitForText(approver, "#toast", "Approved 2 requests.");
  await waitForText(approver, "#headline", "C-3");
  assert.deepEqual(await listRowTitles(approver), ["Refund 80 EUR on C-3"]);

  await approver.goto(`/inbox/${(await callApi("/approvals?tool=mail")).items[0].id}`);
  await waitForText(approver, ".email", "Your kettle is on its way.");
  await auditPage(approver, "email");
});

test("an in-doubt write has its own tab, says what to check, and is resolved", async () => {
  const review = await submitForReview("ship ana");
  // The attempt's deadline is the 20 s timeout of `ship`.
  await approver.goto(`/inbox/${review.id}`);
  await waitForText(approver, "#verdict", /“It did not happen” and “Send it again” are unavailable until .*\d:\d\d/);
  assert.ok(await approver.getByRole("button", { name: "It did not happen" }).isDisabled());
  await approver.goto("/inbox");
  assert.ok(!(await listRowTitles(approver)).join().includes("ship"));
  await approver.getByRole("link", { name: "In doubt 1" }).click();
  await approver.locator("#requests a").click();
  await waitForText(approver, "#headline:focus");
  await waitForText(approver, ".callout", review.idempotency_key);
  await auditPage(approver, "doubt");
  await clickButton(approver, "It happened");
  assert.equal((await waitForEnd(review.task)).calls[1].outcome, "ok");
  await submitForReview("ship rui");
});

test("untrusted text is escaped on every page", async () => {
  const markup = `"'></textarea></title><script>alert(1)</script><img src="/planted" onerror=alert(1)> ![](/planted)`;
  const { id, task } = await submitForReview(`refund ${markup}\u202egnp.exe ${"W".repeat(300)}`);
  for (const path of [
    `/inbox/${id}`,
    `/tasks/${task}`,
    "/tasks",
    "/calls",
    `/tasks?key=${encodeURIComponent(markup).replaceAll("planted", "x")}`,
  ]) {
    await admin.goto(path);
    const pageText = await admin.locator("main").textContent();
    assert.ok(pageText.includes("<script>alert(1)</script>") && !pageText.includes("\u202e"), path);
    assert.equal(await admin.locator("main :is(script, img)").count(), 0, path);
  }
  await admin.goto(`/inbox/${id}`);
  await waitForText(admin, "blockquote", String.raw`\u202egnp.exe`);
  await auditPage(admin, "hostile");
});

test("a file is previewed, run, paused, cancelled and downloaded", async () => {
  await admin.goto("/batches/new");
  await admin.locator("[type=file]").setInputFiles(createCsvFile("empty.csv", ""));
  await waitForText(admin, ".error-message", /\w/);
  assert.ok(await admin.locator("#start").isDisabled());
  const tickets = "prompt\nlook at Zoë's order\ndecline this\ndecline that\nrefund D-1\nlook again\n";
  await admin.locator("[type=file]").setInputFiles(createCsvFile("monday & co.csv", tickets));
  await waitForText(admin, "#preview", "look at Zoë's order");
  const fullPrice = await admin.locator("#preview").textContent();
  await admin.getByText("More options").click();
  await admin.getByLabel("Economy").check();
  await waitUntil(async () => ![fullPrice, ""].includes(await admin.locator("#preview").textContent()));
  await admin.getByLabel("Economy").uncheck();
  await waitUntil(async () => (await admin.locator("#preview").textContent()) === fullPrice);
  await admin.getByLabel("Budget in USD").fill("12.5");
  assert.equal((await callApi("/batches")).items.length, 0);
  await auditPage(admin, "batch-new");
  await clickButton(admin, "Start");
  await waitForText(admin, "#progress-title", /4 of 5 tasks ended\s+\$[\d.]+ spent of \$12.50/);
  await waitForText(admin, "#failures tr", /refusal\s+2/);
  await auditPage(admin, "batch");

  await clickButton(admin, "Pause");
  await waitForText(admin, "h1", "monday & co.csv paused");
  await clickButton(admin, "Resume");
  await waitForText(admin, "h1", "running");
  const [download] = await Promise.all([
    admin.waitForEvent("download"),
    admin.getByRole("link", { name: "CSV" }).click(),
  ]);
  assert.match(await readFile(await download.path(), "utf8"), /Dealt with: at Zoë's order/);
  await clickButton(admin, "Cancel…");
  await clickButton(admin, "Cancel the batch");
  await waitForText(admin, "h1", "cancelled");
  await clickButton(admin, "Retry…");
  await clickButton(admin, "Retry them");
  await waitForText(admin, "h1", /running|finished/);
});

test("a task shows its trace, and takes a reply", async () => {
  const { items } = await callApi("/tasks?tool=refund&outcome=ok");
  const task = items.find((task) => task.calls[1].proposed);
  await admin.getByLabel("Find by id or key").fill(task.id);
  await admin.keyboard.press("Enter");
  await waitForText(admin, "#conversation", "Edited and approved by approver");
  await waitForText(
    admin,
    "#waterfall",
    /Model turn 1.*find.*Model turn 2.*refund.*Approval\s+approver.*Model turn 3/s,
  );
  await waitForText(admin, `a[href="https://traces.example/trace/${task.trace_id}"]`);
  await admin.locator("#waterfall a", { hasText: "refund" }).click();
  await waitForText(admin, "details[open]", "Before an approver's edit");
  await admin.getByLabel("Reply").fill("Thank you");
  await clickButton(admin, "Reply");
  await waitForText(admin, ".turn", "Dealt with: Thank you");
  await auditPage(admin, "task");
});

test("the model's text is shown as it is written, and a task can be cancelled", async () => {
  const task = await callApi("/tasks", { prompt: "think aloud", key: "T-77" });
  await admin.goto("/find?q=T-77");
  const isWatching = admin.waitForResponse(/\/events$/);
  await admin.getByRole("link", { name: "think aloud" }).click();
  await isWatching;
  await fetch(`${process.env.TOOLS}/release`, { method: "POST" });
  await waitForText(admin, ".writing", "<b>think");
  await clickButton(admin, "Cancel…");
  await clickButton(admin, "Cancel the task");
  assert.equal((await waitForEnd(task.id)).state, "cancelled");
});

test("a paused tool is shown on every page", async () => {
  await admin.goto("/");
  await clickButton(admin, "Pause…");
  await admin.getByLabel("What to pause").selectOption("refund");
  await clickButton(admin, "Pause now");
  await waitForText(approver, "#suspensions", "admin paused refund");
  await auditPage(admin, "overview");
  await clickButton(admin, "Resume refund");
  await waitUntil(async () => (await callApi("/status")).stops.length === 0);
});

test("lists are filtered in their URLs", async () => {
  for (const name of ["batches", "tasks", "calls"]) {
    await admin.goto(`/${name}`);
    await auditPage(admin, name);
  }
  await admin.getByLabel("Outcome", { exact: true }).selectOption("rejected");
  await admin.waitForURL("/calls?outcome=rejected");
  assert.match((await admin.locator("#calls tbody a").allTextContents()).join(), /^refund order: A-3[^A]*$/);
});

test("a lost connection and an ended session are reported", async () => {
  await approver.context().setOffline(true);
  await waitForText(approver, "#connection", "The connection is lost");
  await approver.context().setOffline(false);
  await approver.locator("#connection:empty").waitFor({ state: "attached" });
  await approver.context().clearCookies();
  await waitForText(approver, "#connection", "Your session has ended");
  await clickButton(admin, "Sign out");
  await waitForText(admin, "h1", "Sign in");
});
