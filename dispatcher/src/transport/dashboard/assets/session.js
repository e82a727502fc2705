// Signing in and out.

import { findElement } from "./dom.js";
import { postForm, registerFormHandler } from "./forms.js";

const TOKEN_PREFIX = "#token=";

// The token is in the fragment, which is sent neither to the server nor in a Referer header.
function signInFromFragment() {
  if (!location.hash.startsWith(TOKEN_PREFIX)) return;
  const token = decodeURIComponent(location.hash.slice(TOKEN_PREFIX.length));
  history.replaceState(null, "", location.pathname + location.search);
  const form = findElement("#sign-in");
  if (!form) return;
  form.elements.token.value = token;
  form.requestSubmit();
}

registerFormHandler("session", async (form) => {
  await postForm(form);
  if (location.pathname === "/sign-in") location.replace("/");
  else location.reload();
});

addEventListener("hashchange", signInFromFragment);
signInFromFragment();
