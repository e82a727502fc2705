// Shows timestamps in the browser's time zone.

import { delegateEvent, findElement, findElements } from "./dom.js";
import { formatLocalTime } from "./format.js";
import { addRenderListener } from "./page.js";

addRenderListener(() => {
  for (const time of findElements("time.exact")) time.textContent = formatLocalTime(time.dateTime);
});
delegateEvent("pointerover", "time", (time) => {
  time.title = formatLocalTime(time.dateTime);
});
delegateEvent("pointerover", "[data-at]", (bar) => {
  findElement("title", bar).textContent = `${formatLocalTime(bar.dataset.at)}\n${bar.dataset.label}`;
});
