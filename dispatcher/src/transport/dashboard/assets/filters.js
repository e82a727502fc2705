// Applies a list's filters, which are stored in its URL, as soon as one changes.

import { delegateEvent } from "./dom.js";
import { getFormValues } from "./forms.js";

delegateEvent("change", "#filters", (form) => {
  const query = new URLSearchParams(getFormValues(form));
  location.assign(form.action + (query.size ? `?${query}` : ""));
});
