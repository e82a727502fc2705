// Makes Back, Forward and Reload show the server's state. Browsers restore form values by position, which would put
// a tick, a reason or an edit on whichever review now has that position.

import { findElements } from "./dom.js";
import { addRenderListener } from "./page.js";

addRenderListener(() => {
  for (const field of findElements(":is(input, select, textarea):not([autocomplete])")) field.autocomplete = "off";
});

addEventListener("pageshow", (event) => {
  if (event.persisted) location.reload();
});
