// Opens the dialog whose id is in a button's `data-open`. The dialog first receives a cancelable `dialogopen` event.

import { delegateEvent, findElement } from "./dom.js";
import { refreshPage } from "./page.js";

delegateEvent("click", "[data-open]", (button) => {
  const dialog = document.getElementById(button.dataset.open);
  findElement(".error-message", dialog).replaceChildren();
  if (dialog.dispatchEvent(new Event("dialogopen", { bubbles: true, cancelable: true }))) dialog.showModal();
});
delegateEvent("click", "[data-close]", (button) => button.closest("dialog").close());

// Refreshes skip an open dialog, so its `if_version` may be stale.
document.addEventListener("close", refreshPage, { capture: true });
