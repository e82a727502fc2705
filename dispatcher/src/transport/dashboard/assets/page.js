// Loads server-rendered pages into the current document.

import { findElement, findElements } from "./dom.js";
import { morphChildren } from "./morph.js";

const LOAD_TIMEOUT_MS = 10_000;
// Keeps the Turno-Rows header under the 8 KB that proxies accept.
const MAX_ROW_IDS = 100;
const REGION_SELECTORS = ["main", "#sections", "#suspensions"];
const CONNECTION_ERROR = "The connection is lost. What you see may be out of date. Trying again…";
const USER_CHANGED_ERROR = "Another user has signed in to this browser. Reload the page to continue as that user.";
const ERRORS_BY_STATUS = {
  401: "Your session has ended. Reload the page to sign in again.",
  404: "This no longer exists.",
  503: "Turno cannot reach its store. What you see may be out of date. Trying again…",
};

const renderListeners = [];
let latestLoadId = 0;
let navigationCount = 0;

// The URL that renders the current content; undefined on a static page.
export const getSourceUrl = () => findElement("main").dataset.source;

export const isNavigating = () => navigationCount > 0;

// Calls `listener` now and after every update of the page.
export function addRenderListener(listener) {
  renderListeners.push(listener);
  listener();
}

// Returns the parsed page, or throws an Error whose message is for the user.
async function fetchPage(url) {
  const rowIds = findElements("[data-stable-list] > [data-id]").map((row) => row.dataset.id);
  const headers = { "Turno-Rows": rowIds.slice(0, MAX_ROW_IDS).join(",") };
  const response = await fetch(url, { headers, signal: AbortSignal.timeout(LOAD_TIMEOUT_MS) }).catch(() => null);
  const html = response?.ok && (await response.text().catch(() => null));
  const user = response?.headers.get("Turno-User");
  if (user && user !== document.body.dataset.user) throw new Error(USER_CHANGED_ERROR);
  if (!html) throw new Error(ERRORS_BY_STATUS[response?.status] ?? CONNECTION_ERROR);
  return new DOMParser().parseFromString(html, "text/html");
}

// Returns whether the page now shows `url`. A later load supersedes this one.
async function loadPage(url, beforeRender = () => true) {
  latestLoadId += 1;
  const loadId = latestLoadId;
  const rendered = await fetchPage(url).catch((error) => error);
  if (loadId !== latestLoadId) return false;
  findElement("#connection").textContent = rendered instanceof Error ? rendered.message : "";
  if (rendered instanceof Error || !beforeRender(rendered)) return false;

  document.title = rendered.title;
  findElement("main").dataset.source = findElement("main", rendered).dataset.source;
  for (const selector of REGION_SELECTORS) morphChildren(findElement(selector), findElement(selector, rendered));
  for (const listener of renderListeners) listener();
  return true;
}

export async function refreshPage() {
  if (!isNavigating() && getSourceUrl()) await loadPage(getSourceUrl());
}

// Shows `url` without a full page load, unless `beforeRender(renderedDocument)` returns false. Returns whether it did.
export async function navigateTo(url, beforeRender) {
  navigationCount += 1;
  try {
    const isLoaded = await loadPage(url, beforeRender);
    if (isLoaded) history.replaceState(null, "", url);
    return isLoaded;
  } finally {
    navigationCount -= 1;
  }
}
