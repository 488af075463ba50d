// Messages of any format, and overviews, as text for people.

import { counted, html, number, seqs, when } from "./dom.js";

const FOLDED_CHARS = 600;
const EDGE_MESSAGES = 100;

const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value));

// Pairs of a kind and a text. A block that is not known here is shown as its JSON.
function pieces(value, kind = "text") {
  if (value == null || value === "") return [];
  if (typeof value !== "object") return [[kind, String(value)]];
  if (Array.isArray(value)) return value.flatMap((item) => pieces(item, kind));
  const call = (name, input) => ["call", `${name ?? ""} ${asText(input ?? "")}`];
  if (value.role) {
    const content = pieces(value.parts ?? value.content, value.role === "tool" ? "result" : kind);
    return [...content, ...pieces(value.tool_calls)];
  }
  if (value.function) return [call(value.function.name, value.function.arguments)];
  switch (value.type) {
    case "tool_use":
    case "function_call":
      return [call(value.name, value.input ?? value.arguments)];
    case "tool_result":
    case "function_call_output":
      return pieces(value.content ?? value.output, "result");
    case "tool":
      return [...(value.tool_input ? [call(value.tool_name, value.tool_input)] : []), ...pieces(value.tool_output, "result")];
    default:
      return [typeof (value.text ?? value.abstract) === "string" ? [kind, value.text ?? value.abstract] : ["result", asText(value)]];
  }
}

function folded(kind, text) {
  if (text.length <= FOLDED_CHARS) return html("div", { class: `piece ${kind}` }, text);
  const node = html("div", { class: `piece ${kind} folded` }, text.slice(0, FOLDED_CHARS));
  const unfold = (event) => {
    node.textContent = text;
    node.classList.remove("folded");
    event.target.remove();
  };
  return [node, html("button", { class: "link", onclick: unfold }, `Show all ${number(text.length)} characters`)];
}

// `records` are the generated texts that a context holds, by name.
export function message(body, { asJson = false, records = {} } = {}) {
  const parts = asJson ? [["result", JSON.stringify(body, null, 2)]] : pieces(body);
  const has = (record) => record && pieces(body).some(([, text]) => text.includes(record));
  const held = Object.keys(records).filter((name) => has(records[name]));
  const role = String(body.role ?? (String(body.type).endsWith("_output") ? "tool" : "assistant"));
  return html("article", { class: held.length ? "message record" : "message", "data-role": role },
    html("div", { class: "who" }, html("b", {}, role), held.map((name) => html("span", {}, name)), body.seq && `#${body.seq}`),
    html("div", { class: "said" }, parts.flatMap(([kind, text]) => folded(kind, text))));
}

// Draws both ends of a long list, and the rest on request.
export function messages(bodies, options, head = EDGE_MESSAGES) {
  const draw = (some) => some.map((body) => message(body, options));
  if (bodies.length <= head + EDGE_MESSAGES) return draw(bodies);
  const between = bodies.slice(head, -EDGE_MESSAGES);
  const unfold = (event) => event.target.replaceWith(...messages(between, options));
  const button = html("button", { class: "between", onclick: unfold }, `${counted(between.length, "more message")}`);
  return [...draw(bodies.slice(0, head)), button, ...draw(bodies.slice(-EDGE_MESSAGES))];
}

function record(text) {
  return text.split("\n").filter((line) => line.trim()).map((line) =>
    line.startsWith("## ")
      ? html("h4", {}, line.slice(3))
      : html("p", { class: line.startsWith("- ") ? "item" : "soft" }, line.replace(/^- /, "")));
}

export function archive(found) {
  const facts = [seqs(found.first_seq, found.last_seq), counted(found.tokens, "token"), when(found.created_at)];
  const hidden = found.reset ? "A reset ends here." : !found.working_memory && "Working memory was off.";
  return [
    html("div", { class: "heading" },
      html("h2", {}, found.archive_id),
      html("span", { class: `pill ${found.state}` }, found.state),
      found.degraded && html("span", { class: "pill pending" }, "degraded"),
      found.summariser && html("span", { class: "soft" }, `summariser: ${found.summariser}`)),
    html("p", { class: "soft" }, facts.join(" · ")),
    found.error && html("p", { class: "banner" }, found.error, found.attempts && ` (${counted(found.attempts, "attempt")})`),
    ...(found.overview ? record(found.overview) : [html("p", { class: "empty" }, hidden || "It has no overview yet.")]),
    ...(found.checkpoint ? record(`## Checkpoint\n${found.checkpoint}`) : []),
    ...(found.memories.length ? record(["## Memories", ...found.memories.map((one) => `- ${one.text}`)].join("\n")) : []),
  ].filter(Boolean);
}
