// Requests to the daemon, as the chosen user.

import { place } from "./place.js";

const KEY = "turnkeep-key";
const PATIENCE_MS = 30_000;

export class Refusal extends Error {
  constructor(status, error) {
    super(error.message);
    this.status = status;
  }
}

export const keepKey = (key) => sessionStorage.setItem(KEY, key.trim());
export const dropKey = () => sessionStorage.removeItem(KEY);
export const hasKey = () => Boolean(sessionStorage.getItem(KEY));
export const inWords = (error) => (error instanceof Refusal ? error.message : `The daemon did not answer: ${error.message}`);

export async function ask(path, query = {}, { body, owner = place, patience = PATIENCE_MS } = {}) {
  const headers = { "Content-Type": "application/json" };
  if (hasKey()) headers["X-API-Key"] = sessionStorage.getItem(KEY).replace(/[^ -~]/g, "?");
  for (const field of ["account", "user"]) {
    if (owner[field]) headers[`X-Turnkeep-${field}`] = encodeURIComponent(owner[field]);
  }
  const given = Object.entries(query).filter(([, value]) => value != null);
  const response = await fetch(`${path}?${new URLSearchParams(given)}`, {
    method: body ? "POST" : "GET",
    body: JSON.stringify(body),
    headers,
    cache: "no-store",
    signal: AbortSignal.timeout(patience),
  });
  const reply = await response.json();
  if (!response.ok) throw new Refusal(response.status, reply.error);
  return reply.result;
}

// Asks about the open session.
export const look = (what, query, options) => ask(`/inspector/api/${what}`, { session_id: place.session, ...query }, options);

// Runs one at a time. Calls made meanwhile become one more run, so that a slider cannot queue up work.
export function oneAtATime(work) {
  let running = false;
  let wanted = false;
  return async () => {
    wanted = true;
    if (running) return;
    running = true;
    try {
      while (wanted) {
        wanted = false;
        await work();
      }
    } finally {
      running = false;
    }
  };
}
