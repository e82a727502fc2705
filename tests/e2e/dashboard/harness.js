// Shared by the browser tests: one Chromium, signed-in pages, API access and simulated network faults.
// `node.rs` sets the environment. Importing this module also fails any test during which a page has a violation.

import assert from "node:assert/strict";
import { after, afterEach } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import axe from "axe-core";
import { chromium } from "playwright-core";

const { CHROMIUM, SERVER, TOKEN, TURNO_TEST_SCREENSHOTS } = process.env;
const TIMEOUT_MS = Number(process.env.TURNO_TEST_BROWSER_TIMEOUT_MS ?? 60_000);
const KEYSTROKE_INTERVAL_MS = 80;
const VIEWPORTS = { wide: { width: 1360, height: 850 }, narrow: { width: 390, height: 800 } };

const browser = await chromium.launch({ executablePath: CHROMIUM, args: ["--disable-gpu", "--disable-quic"] });

// Uncaught errors, CSP violations, native dialogs, token leaks, injected requests and accessibility failures.
const violations = [];

afterEach(() => assert.deepEqual(violations.splice(0), []));
after(() => browser.close());

export const getToken = (user) => TOKEN.replace("USER", user);

// Opens a page in `context`, by default a new one with its own cookies.
export async function openPage(context) {
  context ??= await browser.newContext({ baseURL: SERVER, viewport: VIEWPORTS.wide });
  context.setDefaultTimeout(TIMEOUT_MS);
  const page = await context.newPage();
  page.on("pageerror", (error) => violations.push(error.stack));
  page.on("dialog", (dialog) => violations.push(`native dialog: ${dialog.message()}`));
  page.on("console", (message) => /Content.Security.Policy/i.test(message.text()) && violations.push(message.text()));
  page.on("request", (request) => {
    const url = request.url();
    const hasToken = (url + request.headers().referer).includes(getToken(""));
    if (hasToken || !url.startsWith(SERVER) || url.includes("planted")) violations.push(`request for ${url}`);
  });
  return page;
}

// Opens a page that is signed in as `user`: "admin", "approver", "viewer" or "submitter".
export async function signIn(user, context) {
  const page = await openPage(context);
  await page.goto(`/sign-in#token=${getToken(user)}`);
  await page.locator("#top").waitFor();
  return page;
}

// Sends GET, or POST if there is a `body`, to `/v1` + `path`.
export async function callApi(path, body, user = "admin") {
  const headers = { Authorization: `Bearer ${getToken(user)}` };
  const method = body ? "POST" : "GET";
  const response = await fetch(`${SERVER}/v1${path}`, { method, headers, body: JSON.stringify(body) });
  const text = await response.text();
  assert.ok(response.ok, `${method} ${path} returned ${response.status}: ${text}`);
  return JSON.parse(text);
}

// Polls `getValue` and returns its first truthy result.
export async function waitUntil(getValue) {
  for (const deadline = Date.now() + TIMEOUT_MS; Date.now() < deadline; await sleep(50)) {
    const value = await getValue();
    if (value) return value;
  }
  assert.fail(`timed out after ${TIMEOUT_MS} ms waiting for ${getValue}`);
}

// Submits a task and returns its first review.
export async function submitForReview(prompt) {
  const task = await callApi("/tasks", { prompt });
  return waitUntil(async () => (await callApi(`/approvals?task=${task.id}`)).items[0]);
}

export function waitForEnd(taskId) {
  return waitUntil(async () => {
    const task = await callApi(`/tasks/${taskId}`);
    return task.ended_at && task;
  });
}

export const waitForText = (page, selector, hasText) => page.locator(selector, { hasText }).first().waitFor();
export const getButton = (page, name) => page.getByRole("button", { name, exact: true });
export const clickButton = (page, name) => getButton(page, name).click();
export const typeText = (page, text) => page.keyboard.type(text, { delay: KEYSTROKE_INTERVAL_MS });

export async function pressKeys(page, ...keys) {
  for (const key of keys) await page.keyboard.press(key, { delay: KEYSTROKE_INTERVAL_MS });
}

// Double-clicks the position of a button. `betweenClicks` can wait for the page to change under the pointer.
export async function doubleClickButton(page, name, betweenClicks = () => sleep(150)) {
  await clickButton(page, name);
  await betweenClicks();
  await page.mouse.down({ clickCount: 2 });
  await page.mouse.up({ clickCount: 2 });
}

// Delays responses to requests that match `urlPattern` until the returned function is called.
export async function holdResponses(page, urlPattern) {
  const { promise, resolve } = Promise.withResolvers();
  await page.route(urlPattern, async (route) => {
    const response = await route.fetch();
    await promise;
    await route.fulfill({ response });
  });
  return resolve;
}

// The next request that matches `urlPattern` reaches the server, but its response is lost.
export function dropNextResponse(page, urlPattern) {
  const dropResponse = async (route) => {
    await route.fetch();
    await route.abort("connectionreset");
  };
  return page.route(urlPattern, dropResponse, { times: 1 });
}

// Checks accessibility and horizontal overflow. Saves screenshots if TURNO_TEST_SCREENSHOTS names a directory.
export async function auditPage(page, name) {
  await page.evaluate(axe.source);
  const variants = [
    ["narrow", "light"],
    ["narrow", "dark"],
    ["wide", "dark"],
    ["wide", "light"],
  ];
  for (const [size, colorScheme] of variants) {
    await page.setViewportSize(VIEWPORTS[size]);
    await page.emulateMedia({ colorScheme });
    const label = `${name}-${size}-${colorScheme}`;
    if (TURNO_TEST_SCREENSHOTS)
      await page.screenshot({ path: `${TURNO_TEST_SCREENSHOTS}/${label}.png`, fullPage: true });
    // Wide light and narrow dark cover both layouts and both palettes.
    if ((size === "wide") !== (colorScheme === "light")) continue;
    const report = await page.evaluate(() => window.axe.run({ preload: false, resultTypes: ["violations"] }));
    for (const { id, nodes } of report.violations)
      violations.push(`${label}: ${id}: ${nodes[0].html} ${nodes[0].failureSummary}`);
    const isOverflowing = await page.evaluate(() => document.documentElement.scrollWidth > innerWidth);
    if (isOverflowing) violations.push(`${label} overflows horizontally`);
  }
}
