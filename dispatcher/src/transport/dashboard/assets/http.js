// POST requests to the server.

import { capitalizeText } from "./format.js";

// Idempotency keys of requests that have not succeeded yet, by fingerprint.
const pendingKeys = new Map();

// Returns the response if its status is 2xx. Otherwise throws an Error, whose `cause` is the problem document if any.
export async function sendPost(url, body) {
  // Tabs share the session cookie, so the server checks that it still belongs to the user whom this page shows.
  const headers = { "Turno-Dashboard": "1", "Turno-User": document.body.dataset.user };
  const response = await fetch(url, { method: "POST", body, headers }).catch(() => {
    throw new Error("The connection is lost, so this may or may not have gone through.");
  });
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({ detail: `The server answered ${response.status}.` }));
  throw new Error(formatProblem(problem), { cause: problem });
}

// Omits the ids and version numbers that only API clients need.
export function formatProblem(problem) {
  const detail = problem.detail.replace(/ since it was read \(version .*?\)/, " since you saw it");
  return capitalizeText(detail.replace(/^(request|task|batch)_\w+ (?=is|has|belongs)/, "this $1 "));
}

// Calls `send(key)`. The key is reused for the same `fingerprint` until `send` succeeds, so a resend after a lost
// response is deduplicated by the server.
export async function sendWithIdempotencyKey(fingerprint, send) {
  // `crypto.randomUUID` is unavailable on plain HTTP.
  if (!pendingKeys.has(fingerprint)) pendingKeys.set(fingerprint, crypto.getRandomValues(new Uint8Array(16)).toHex());
  const result = await send(pendingKeys.get(fingerprint));
  pendingKeys.delete(fingerprint);
  return result;
}
