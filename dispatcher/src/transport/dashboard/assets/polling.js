// Refreshes the page periodically, unless the Live button is off.

import { delegateEvent, findElement } from "./dom.js";
import { addRenderListener, refreshPage } from "./page.js";

const TICK_MS = 250;
const MIN_INTERVAL_MS = 2000;
const MAX_INTERVAL_MS = 8000;
const HIDDEN_INTERVAL_MS = 30_000;
// The interval grows with the response time, so that many tabs put less load on a busy server.
const BACKOFF_FACTOR = 20;

let nextPollTime = Date.now() + MIN_INTERVAL_MS;

export const isLive = () => sessionStorage.live !== "off";

async function pollServer() {
  if (Date.now() >= nextPollTime && isLive()) {
    const startTime = Date.now();
    await refreshPage();
    const interval = Math.min(MIN_INTERVAL_MS + BACKOFF_FACTOR * (Date.now() - startTime), MAX_INTERVAL_MS);
    nextPollTime = Date.now() + (document.hidden ? HIDDEN_INTERVAL_MS : interval);
  }
  setTimeout(pollServer, TICK_MS);
}

function updateLiveButton() {
  findElement("#live")?.setAttribute("aria-pressed", isLive());
}

delegateEvent("click", "#live", () => {
  sessionStorage.live = isLive() ? "off" : "on";
  updateLiveButton();
});
document.addEventListener("visibilitychange", () => {
  if (!document.hidden) nextPollTime = 0;
});
addRenderListener(updateLiveButton);
pollServer();
