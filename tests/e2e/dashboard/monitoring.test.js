// The overview, the list of calls and Find, wide and at phone width. `../monitoring/mod.rs` seeds three refunds.

import assert from "node:assert/strict";
import { text } from "node:stream/consumers";
import { test } from "node:test";
import {
  auditPage,
  callApi,
  clickButton,
  signIn,
  submitForReview,
  typeText,
  waitForEnd,
  waitForText,
} from "./harness.js";

const viewer = await signIn("viewer");

test("an auditor lists and downloads one day's refunds", async () => {
  await viewer.goto("/calls?tool=refund");
  for (const label of ["From", "To"]) {
    await viewer.getByLabel(label, { exact: true }).focus();
    await typeText(viewer, "03112026");
  }
  await viewer.getByLabel("Time zone").selectOption("Europe/Berlin");
  await clickButton(viewer, "Apply dates");
  await waitForText(viewer, "#calls th", "Europe/Berlin");
  await viewer.getByLabel("Outcome", { exact: true }).selectOption("ok");
  await viewer.waitForURL(/outcome=ok/);
  const times = await viewer.locator("#calls td.number").allTextContents();
  assert.deepEqual(times, ["2026-03-11 01:00:00", "2026-03-11 00:30:00"]);

  const download = viewer.waitForEvent("download");
  await viewer.getByRole("link", { name: "Download CSV" }).click();
  const csv = await text(await (await download).createReadStream());
  assert.deepEqual(csv.match(/^2026[^,]+/gm), ["2026-03-11T00:00:00.000Z", "2026-03-10T23:30:00.000Z"]);
});

test("a phone shows who decided each call, and when it ran", async () => {
  const review = await submitForReview("refund order A-1, whose kettle arrived with a cracked lid");
  await callApi(`/approvals/${review.id}/decision`, { verdict: "approve" }, "approver");
  await waitForEnd(review.task);
  await waitForEnd((await callApi("/tasks", { prompt: "mail the customer" })).id);
  await callApi("/archive", { before: "2026-03-10T12:00:00Z" });
  await viewer.goto("/calls");
  await auditPage(viewer, "calls");
  await viewer.setViewportSize({ width: 390, height: 800 });
  for (const selector of ["text=Approved by approver", "text=2026-03-11 00:00:00"]) {
    const box = await viewer.locator(selector).boundingBox();
    assert.ok(box && box.x + box.width <= 390, `${selector} is hidden`);
  }
});

test("the overview links a failing tool to its calls", async () => {
  await viewer.goto("/");
  await waitForText(viewer, "#health tr", /mail\s+1 of 1 attempt failed.*failing/s);
  await auditPage(viewer, "overview");
  await viewer.locator("#unsuccessful-calls tbody a").click();
  await waitForText(viewer, "#calls tbody", "550 no such mailbox");
  await viewer.goto("/tasks");
  await auditPage(viewer, "tasks");
});

test("a task's trace shows the time before a reply apart from its waits", async () => {
  const task = await waitForEnd((await callApi("/tasks", { prompt: "hello there" })).id);
  await callApi(`/tasks/${task.id}/reply`, { text: "One more thing" });
  await waitForEnd(task.id);
  await viewer.goto(`/tasks/${task.id}`);
  await waitForText(viewer, ".figures", "Finished, until reopened");
  await auditPage(viewer, "reopened-task");
});

test("Find says what it accepts when nothing matches", async () => {
  await viewer.goto("/find?q=nothing");
  await waitForText(viewer, ".empty", "No task matches");
  await auditPage(viewer, "find");
});
