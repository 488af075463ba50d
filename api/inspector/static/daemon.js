// Requests to the daemon, as the chosen user.

export const owner = { account: "", user: "" };

export class Refusal extends Error {
  constructor(status, error) {
    super(error.message);
    this.status = status;
    this.details = error.details ?? {};
  }
}

export const keepKey = (key) => sessionStorage.setItem("turnkeep-key", key.trim());
export const hasKey = () => Boolean(sessionStorage.getItem("turnkeep-key"));

export async function ask(path, query = {}, body = undefined) {
  const headers = { "Content-Type": "application/json" };
  if (hasKey()) headers["X-API-Key"] = sessionStorage.getItem("turnkeep-key").replace(/[^ -~]/g, "?");
  for (const [field, name] of Object.entries(owner)) {
    if (name) headers[`X-Turnkeep-${field}`] = encodeURIComponent(name);
  }
  const given = Object.entries(query).filter(([, value]) => value != null);
  const options = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, cache: "no-store" };
  const response = await fetch(`${path}?${new URLSearchParams(given)}`, options);
  const reply = await response.json();
  if (!response.ok) throw new Refusal(response.status, reply.error);
  return reply.result;
}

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
