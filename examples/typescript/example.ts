// Appends, commits and reads a context, with types generated from /openapi.json.
// Usage: npm start -- [URL]

import createClient from "openapi-fetch";
import type { components, paths } from "./build/turnkeep.js";

const key = process.env.TURNKEEP_API_KEY;
const turnkeep = createClient<paths>({
  baseUrl: process.argv[2] ?? "http://127.0.0.1:1933",
  headers: key ? { Authorization: `Bearer ${key}` } : {},
});

function result<T>(reply: { data?: { result: T }; error?: components["schemas"]["Failure"] }): T {
  if (!reply.data) throw new Error(`${reply.error?.error.code}: ${reply.error?.error.message}`);
  return reply.data.result;
}

const { session_id } = result(await turnkeep.POST("/api/v1/sessions", { body: { token_budget: 8000 } }));
const path = { session_id };

const appended = result(
  await turnkeep.POST("/api/v1/sessions/{session_id}/messages/batch", {
    params: { path },
    body: {
      format: "openai",
      ids: ["m1", "m2", "m3"],
      messages: [
        { role: "user", content: "Move my flight to Friday." },
        { role: "assistant", content: "Done. You are on HAT170." },
        { role: "user", content: "Which seat?" },
      ],
    },
  }),
);

const commit = result(
  await turnkeep.POST("/api/v1/sessions/{session_id}/commit", { params: { path }, body: { keep_recent_count: 1 } }),
);

const context = result(
  await turnkeep.GET("/api/v1/sessions/{session_id}/context", { params: { path, query: { format: "openai" } } }),
);

console.log(`${appended.added} appended, ${commit.archive_ids.join(", ")} made, ${context.estimatedTokens} tokens`);
console.log(context.messages);
