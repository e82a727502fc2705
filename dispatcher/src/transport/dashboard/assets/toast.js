// Transient status messages.

import { findElement } from "./dom.js";

const MIN_DURATION_MS = 3000;
const DURATION_PER_CHARACTER_MS = 40;

let hideTimer;

export function showToast(text) {
  const toast = findElement("#toast");
  toast.textContent = text;
  clearTimeout(hideTimer);
  hideTimer = setTimeout(() => toast.replaceChildren(), MIN_DURATION_MS + DURATION_PER_CHARACTER_MS * text.length);
}

export function showToastOnNextPage(text) {
  sessionStorage.toast = text;
}

if (sessionStorage.toast) showToast(sessionStorage.toast);
sessionStorage.removeItem("toast");
