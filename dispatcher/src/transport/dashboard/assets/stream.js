// Streams the model's output into the task page. Browsers limit connections per host, so only a visible tab connects.

import { delegateEvent, findElement } from "./dom.js";
import { addRenderListener, refreshPage } from "./page.js";
import { isLive } from "./polling.js";

const REFRESH_DEBOUNCE_MS = 200;

const textByTurn = new Map();
let eventSource = null;
let refreshTimer = null;

function updateStream() {
  const output = findElement("[data-events]");
  if (!output || document.hidden || !isLive()) {
    eventSource?.close();
    eventSource = null;
    return;
  }
  output.textContent = textByTurn.get(Number(output.dataset.turn)) ?? "";
  if (eventSource) return;
  eventSource = new EventSource(output.dataset.events);
  eventSource.addEventListener("text", appendText);
  eventSource.addEventListener("task", scheduleRefresh);
}

function appendText({ data }) {
  const { turn, offset, text } = JSON.parse(data);
  const prefix = offset === 0 ? "" : (textByTurn.get(turn) ?? "…");
  textByTurn.set(turn, prefix + text);
  updateStream();
}

function scheduleRefresh() {
  if (refreshTimer !== null) return;
  refreshTimer = setTimeout(() => {
    refreshTimer = null;
    refreshPage();
  }, REFRESH_DEBOUNCE_MS);
}

delegateEvent("click", "#live", updateStream);
document.addEventListener("visibilitychange", updateStream);
addRenderListener(updateStream);
