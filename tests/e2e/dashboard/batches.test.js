// Batches in the dashboard, from upload to download. `../batches/browser.rs` checks what reached the tools.

import assert from "node:assert/strict";
import { mkdtempDisposable, readFile, utimes, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { test } from "node:test";
import {
  auditPage,
  callApi,
  clickButton,
  doubleClickButton,
  dropNextResponse,
  getButton,
  pressKeys,
  signIn,
  typeText,
  waitForText,
  waitUntil,
} from "./harness.js";

const AGAIN_LABEL = "Run rows even if they were submitted before";

const page = await signIn("admin");

const formatCsv = (bodies) => ["body", ...bodies].join("\n");
const getBatchId = () => new URL(page.url()).pathname.split("/").at(-1);
const getBatch = () => callApi(`/batches/${getBatchId()}`);
const countBatches = async () => (await callApi("/batches")).items.length;
const waitForBatchPage = () => page.waitForURL(/\/batches\/batch_/);

async function chooseFile(name, content) {
  await page.goto("/batches/new");
  await page.getByText("More options").click();
  await page.locator("[type=file]").setInputFiles({ name, mimeType: "text/csv", buffer: Buffer.from(content) });
}

async function startBatch(name, bodies, fields = {}) {
  await chooseFile(name, formatCsv(bodies));
  for (const [label, value] of Object.entries(fields)) await page.getByLabel(label).fill(value);
  await clickButton(page, "Start");
  await waitForBatchPage();
}

async function assertErrorIsVisible(text) {
  await waitForText(page, "#upload-error", text);
  const { y, height } = await page.locator("#upload-error").boundingBox();
  assert.ok(y >= 52 && y + height <= page.viewportSize().height, `the error is at y=${y}, outside the viewport`);
}

test("an overlapping export lists its skipped rows, and failures have the file's row numbers", async () => {
  await startBatch("monday.csv", ["Export 1", "Export 2"]);
  await waitForText(page, "h1", "finished");
  const firstTaskId = `${getBatchId().replace("batch", "task")}_1`;

  await chooseFile("tuesday.csv", formatCsv(["Export 1", "Export 2", "Export 3", "Export 3", "Fail 1"]));
  await waitForText(page, "#preview", /Tasks\s*2\s*Skipped rows\s*3/);
  await waitForText(page, "#preview", "Prompt of row 4");
  await waitForText(page, "#preview tr", /5\s*Row 4 of this file/);
  await auditPage(page, "batch-preview-skipped");
  await clickButton(page, "Start");
  await waitForText(page, "h1", "finished with failures");
  await waitForText(page, "#failures", "Row 6:");
  await waitForText(page, "#skipped a", firstTaskId);
  await auditPage(page, "batch-skipped");

  const downloading = page.waitForEvent("download");
  await page.getByRole("link", { name: "CSV" }).click();
  const download = await downloading;
  assert.equal(download.suggestedFilename(), "tuesday-results.csv");
  assert.match(await readFile(await download.path(), "utf8"), /failed,model_error,.*Malformed request/);

  await page.getByRole("link", { name: "Row 6:" }).click();
  await waitForText(page, ".meta a", "Row 6 of its batch");
});

test("an upload error is in view, gives no command-line advice, and links to the earlier batch", async () => {
  await chooseFile("bad.csv", "id,text\n1,Hello\n");
  await assertErrorIsVisible('no column "body"');

  await chooseFile("monday.csv", formatCsv(["Export 1", "Export 2"]));
  await waitForText(page, "#preview", "These rows were submitted before");
  await page.getByLabel("Rows to try first").fill("1");
  await page.setViewportSize({ width: 1360, height: 500 });
  await clickButton(page, "Start");
  await assertErrorIsVisible(AGAIN_LABEL);
  const advicePattern = /Open the earlier batch to change its budget or limit\..*repeats their writes/;
  assert.match(await page.locator("#upload-error").textContent(), advicePattern);
  assert.doesNotMatch(await page.locator("#upload-error").textContent(), /--|turno /);
  await auditPage(page, "batch-upload-error");
  await page.getByLabel("Budget in USD").fill("3");
  await clickButton(page, "Start");
  await assertErrorIsVisible("without this budget");
  assert.match(await page.locator("#upload-error").textContent(), advicePattern);
  await page.locator("#upload-error").getByRole("link", { name: "Open the earlier batch" }).click();
  await waitForText(page, "h1", "monday.csv");
});

test("a file that is edited after its preview can be chosen again", async () => {
  await using directory = await mkdtempDisposable(join(tmpdir(), "turno-upload-"));
  const path = join(directory.path, "edited.csv");
  await writeFile(path, formatCsv(["Edited 1"]));
  await utimes(path, 1000, 1000);
  await page.goto("/batches/new");
  await page.locator("[type=file]").setInputFiles(path);
  await waitForText(page, "#preview", "Edited 1");

  await writeFile(path, formatCsv(["Edited 2"]));
  await clickButton(page, "Start");
  await assertErrorIsVisible("edited.csv was changed");
  assert.ok(await getButton(page, "Start").isDisabled());
  await page.locator("[type=file]").setInputFiles(path);
  await waitForText(page, "#preview", "Edited 2");
  await clickButton(page, "Start");
  await waitForText(page, "h1", "finished");
});

test("Enter in a field starts nothing, and Back after Start leaves a usable form", async () => {
  const batchCount = await countBatches();
  await chooseFile("back.csv", formatCsv(["Back 1"]));
  await waitForText(page, "#preview", "Back 1");
  await page.getByLabel("Key column").focus();
  await typeText(page, "id");
  await pressKeys(page, "Enter");
  await assertErrorIsVisible('no column "id"');
  await pressKeys(page, "Backspace", "Backspace", "Enter");
  await waitForText(page, "#preview", "Back 1");
  await page.getByLabel("Name").focus();
  await typeText(page, "Went back");
  await pressKeys(page, "Enter");
  assert.equal(await countBatches(), batchCount);
  await clickButton(page, "Start");
  await waitForText(page, "h1", "Went back finished");

  await page.goBack();
  await waitForText(page, "#preview", /Choose a file|These rows were submitted before/);
  const hasFile = (await page.locator("[type=file]").inputValue()) !== "";
  await waitForText(page, "#preview", hasFile ? "These rows were submitted before" : "Choose a file");
  await page
    .locator("[type=file]")
    .setInputFiles({ name: "next.csv", mimeType: "text/csv", buffer: Buffer.from("body\nNext") });
  await waitForText(page, "#preview", "Next");
  assert.ok(await getButton(page, "Start").isEnabled());
});

test("a double click or a lost response on Start makes one batch", async () => {
  const batchCount = await countBatches();
  await chooseFile("double.csv", formatCsv(["Double 1"]));
  await page.getByLabel(AGAIN_LABEL).check();
  await doubleClickButton(page, "Start");
  await waitForText(page, "h1", "finished");

  await chooseFile("lost.csv", formatCsv(["Lost 1"]));
  await page.getByLabel(AGAIN_LABEL).check();
  // The proxy of `dropNextResponse` cannot forward a file, so the response is dropped inside the page.
  await page.evaluate(() => {
    const originalFetch = window.fetch;
    window.fetch = async (url, options) => {
      const response = await originalFetch(url, options);
      if (!url.includes("/upload")) return response;
      window.fetch = originalFetch;
      throw new TypeError("Failed to fetch");
    };
  });
  await clickButton(page, "Start");
  await assertErrorIsVisible("may or may not have gone through");
  await clickButton(page, "Start");
  await waitForText(page, "h1", "finished");
  assert.equal(await countBatches(), batchCount + 2);
});

test("a double click on Pause, and a resent Resume, leave the trial limit in place", async () => {
  await startBatch("pause.csv", ["Pause 1", "Pause 2"], { "Rows to try first": "1" });
  await waitForText(page, "h1", "held");
  await doubleClickButton(page, "Pause", () => getButton(page, "Resume").waitFor());
  await waitForText(page, "#trial-notice", "Resume continues only the trial");
  assert.equal((await getBatch()).state, "paused");

  await dropNextResponse(page, "**/resume");
  await clickButton(page, "Resume");
  await waitForText(page, "h1", "held");
  const { version, limit } = await getBatch();
  assert.deepEqual({ version, limit }, { version: 2, limit: 1 });
});

test("the rows that a trial holds are labelled held", async () => {
  assert.doesNotMatch(await page.locator(".states").textContent(), /paused/);
  await page.getByRole("link", { name: "1 held" }).click();
  await waitForText(page, "tbody .state", "waiting · held");
  await page.getByRole("link", { name: "Pause 2" }).click();
  await waitForText(page, "h1 .state", "waiting · held");
});

test("an exhausted budget is named, and raising it keeps the trial limit", async () => {
  await startBatch("budget.csv", ["Budget 1", "Budget 2"], { "Rows to try first": "1", "Budget in USD": "0.001" });
  await waitForText(page, "h1", "out of budget");
  await waitForText(page, "#budget-notice", /This batch's budget of \$0\.001/);
  await auditPage(page, "batch-out-of-budget");
  for (const [buttonName, budget] of [
    ["Raise the budget…", 5],
    ["Budget…", 7],
  ]) {
    await clickButton(page, buttonName);
    await page.getByLabel("USD in all").fill(String(budget));
    await clickButton(page, "Set the budget");
    await waitForText(page, "#progress-title", `of $${budget}.00`);
    await waitForText(page, "h1", "held");
  }
  assert.equal((await getBatch()).limit, 1);
});

test("the remaining rows have their own confirmed button while a trial row awaits approval", async () => {
  await startBatch("trial.csv", ["Refund 1", "Trial 2", "Trial 3", "Trial 4"], { "Rows to try first": "1" });
  await waitForText(page, ".states", "1 approval");
  await callApi(`/tasks/${getBatchId().replace("batch", "task")}_4/cancel`, {});
  await waitForText(page, "#trial-notice", "limited to the first 1 row");
  await clickButton(page, "Run the remaining 2 rows…");
  await auditPage(page, "batch-run-remaining");
  assert.equal((await getBatch()).limit, 1);
  await clickButton(page, "Run them");
  await waitForText(page, "#progress-title", "3 of 4 tasks ended");
  assert.equal(await page.locator("#trial-notice").count(), 0);
});

test("a rejected call is not shown as a failure", async () => {
  const batchId = getBatchId();
  const [review] = (await callApi(`/approvals?batch=${batchId}`)).items;
  await callApi(`/approvals/${review.id}/decision`, { verdict: "reject" });
  await waitForText(page, "h1 .state.finished", /^finished$/);
  await waitForText(page, "main a", "1 rejected");
  await page.goto("/batches");
  await waitForText(page, `#${batchId} .state.finished`, /^finished$/);
  assert.equal(await page.locator(`#${batchId} .failure-count`).count(), 0);
});

test("a batch whose emails were refused is not green, and can be retried", async () => {
  await startBatch("bounces.csv", ["Bounce 1", "Bounce 2"]);
  await waitForText(page, "h1 .state.failed", "finished with failures");
  const batchId = getBatchId();
  await page.goto("/batches");
  await waitForText(page, `#${batchId} .failure-count`, "2");
  await auditPage(page, "batch-list");
  await page.setViewportSize({ width: 390, height: 800 });
  const subtitle = page.locator(`#${batchId} .main .muted`, { hasText: "admin" });
  const isClipped = await subtitle.evaluate((element) => element.scrollWidth > element.clientWidth);
  assert.ok(!isClipped, "the submitter is clipped at 390 px");
  await page.setViewportSize({ width: 1360, height: 850 });

  await page.goto(`/batches/${batchId}`);
  await fetch(`${process.env.TOOLS}/repair`);
  await clickButton(page, "Retry…");
  await auditPage(page, "batch-retry-calls");
  await clickButton(page, "Retry them");
  await waitForText(page, "h1 .state.finished", "finished");
  assert.deepEqual((await getBatch()).unsuccessful_calls, {});
});

test("a stale Retry dialog does not undo a colleague's cancel", async () => {
  await startBatch("stale.csv", ["Fail 2", "Stale 2"], { "Rows to try first": "1" });
  await waitForText(page, "#failures", "Row 2:");
  await clickButton(page, "Retry…");
  await callApi(`/batches/${getBatchId()}/cancel`, {});
  await waitForText(page, "h1", "cancelled");
  await clickButton(page, "Retry them");
  await waitForText(page, "#retry .error-message", "has changed");
  await waitUntil(async () => (await getBatch()).state === "cancelled");
});
