// DOM helpers. Untrusted text enters the page only as server-rendered markup or as text nodes.

export const findElement = (selector, root = document) => root.querySelector(selector);
export const findElements = (selector, root = document) => [...root.querySelectorAll(selector)];
export const isTextField = (element) => element.matches("textarea, select, input:not([type=checkbox])");

export function createElement(tagName, ...children) {
  const element = document.createElement(tagName);
  element.append(...children);
  return element;
}

// Calls `handler(element, event)` for events inside an element that matches `selector`, including future elements.
export function delegateEvent(type, selector, handler) {
  document.addEventListener(type, (event) => {
    const element = event.target.closest?.(selector);
    if (element) handler(element, event);
  });
}
