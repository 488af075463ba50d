// An agent on Vercel's AI SDK: node agent.js DAEMON_URL FORMAT HEADERS_AS_JSON TURNS
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { jsonSchema, stepCountIs, streamText, tool } from "ai";

const [url, format, headers, turns] = process.argv.slice(2);
const settings = { baseURL: `${url}/v1`, apiKey: "not-a-key", headers: JSON.parse(headers) };
const model = {
  openai: createOpenAI(settings).chat,
  responses: createOpenAI(settings).responses,
  anthropic: createAnthropic(settings),
}[format]("house-model");

const line = (path, n) => `${path} line ${n}: the handler checks the order and returns its status`;
const read = tool({
  inputSchema: jsonSchema({ type: "object", properties: { path: { type: "string" } }, required: ["path"] }),
  execute: ({ path }) => Array.from({ length: 8 }, (_, n) => line(path, n)).join("\n"),
});

const messages = [];
for (let turn = 0; turn < Number(turns); turn++) {
  messages.push({ role: "user", content: `Task ${turn}.` });
  const result = streamText({
    model,
    instructions: "Be careful.",
    messages,
    tools: { read },
    maxOutputTokens: 500,
    maxRetries: 0,
    stopWhen: stepCountIs(1000),
    onError: ({ error }) => {
      console.error(error);
      process.exit(1);
    },
  });
  messages.push(...(await result.responseMessages));
}
