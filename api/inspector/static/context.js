// The left pane: what the model gets at one budget, or what it got for one reply.

import { $, button, counted, html, number, reconcile, redraw, say, seqs } from "./dom.js";
import { go, place } from "./place.js";
import { row, STATES } from "./rows.js";

const LEAST_BUDGET = 100;
const MOST_BUDGET = 1_000_000;
const EDGE_ROWS = 100;
const ALWAYS_COUNTED = ["raw", "shortened", "left_out", "summarised"];

export const UNFITTED = "The gateway passed the last request on unchanged, so the model saw all that the client sent.";

let headRows = EDGE_ROWS;
let payload = "";

export function budgetFault() {
  const isSound = !place.budget || place.reply || /^[1-9]\d{0,11}$/.test(place.budget);
  return isSound ? null : "A token budget is a whole number, from 1 to 999,999,999,999.";
}

export function drawContext(view) {
  const { context } = view;
  drawControls(view);
  $("used").textContent = context ? size(context) : "";
  say($("provenance"), context && provenance(view));
  redraw($("shares"), context && shares(context.runs));
  payload = context?.payload ?? "";
  $("copy").hidden = !payload;
  $("copy").textContent = "Copy";
  if (!context) reconcile($("context"), [view.why_none], (why) => html("p", { class: "empty" }, why));
  else if (payload) reconcile($("context"), [payload], (text) => html("pre", { id: "payload" }, text));
  else drawRows(context.rows);
}

function title(isUnfitted) {
  if (place.reply) return `What message ${number(Number(place.reply))} answered`;
  return isUnfitted ? "What the model will get once a request is fitted" : "What the model gets";
}

function drawControls({ context, format, is_unfitted: isUnfitted }) {
  const budget = place.budget ?? context?.token_budget ?? "";
  $("context-title").textContent = title(isUnfitted);
  $("now").hidden = !place.reply;
  $("budget-row").hidden = Boolean(place.reply);
  $("format").value = context?.format ?? format;
  $("format").disabled = Boolean(place.reply);
  $("as-json").checked = Boolean(place.json);
  // A field that was emptied to type in it stays empty, and one that holds a typing error keeps it.
  if (document.activeElement !== $("budget") || (Number($("budget").value) && $("budget").value !== budget)) $("budget").value = budget;
  if (budget > 0) $("slider").value = (1000 * Math.log(budget / LEAST_BUDGET)) / Math.log(MOST_BUDGET / LEAST_BUDGET);
}

// A reply keeps turnkeep's own count of its context, which is not in the provider's tokens as the budget is.
function size({ tokens, token_budget: budget }) {
  return place.reply ? `${counted(tokens, "token")} by turnkeep's count` : `${number(tokens)} of ${counted(budget, "token")}`;
}

function provenance({ context, is_unfitted: isUnfitted }) {
  if (!place.reply) return isUnfitted && UNFITTED;
  const { head, token_budget: budget, tool_tokens: toolTokens } = context;
  return [
    "Rebuilt, and it matches the checksum stored with the reply.",
    `It was read at a budget of ${number(budget)}, when the session had ${head ? seqs(1, head) : "no messages"}.`,
    toolTokens && `Tool schemas and the like took ${counted(toolTokens, "token")} of it, and are not kept.`,
  ].filter(Boolean).join(" ");
}

function shares(runs) {
  return Object.entries(STATES).map(([state, words]) => {
    const count = runs.reduce((sum, run) => sum + (run.state === state ? run.last_seq - run.first_seq + 1 : 0), 0);
    const isWorthSaying = count > 0 || ALWAYS_COUNTED.includes(state);
    return isWorthSaying && html("span", {}, html("i", { class: state }), html("b", {}, number(count)), ` ${words}`);
  });
}

// Draws both ends of a long list, and the rest on request.
function drawRows(rows) {
  const between = rows.length - headRows - EDGE_ROWS;
  const items = between > 0 ? [...rows.slice(0, headRows), "more", ...rows.slice(-EDGE_ROWS)] : rows;
  reconcile($("context"), items, (item) => (item === "more" ? button("", null, { class: "between", "aria-disabled": false }) : row(item)));
  const more = $("context").querySelector(".between");
  if (!more) return;
  more.textContent = counted(between, "more message");
  more.onclick = () => {
    headRows += 2 * EDGE_ROWS;
    drawRows(rows);
  };
}

// A page that is not served over HTTPS or from loopback has no clipboard, so there the text is only selected.
async function copy() {
  try {
    await navigator.clipboard.writeText(payload);
    $("copy").textContent = "Copied";
  } catch {
    getSelection().selectAllChildren($("payload"));
    $("copy").textContent = "Selected: press Ctrl+C";
  }
}

$("slider").addEventListener("input", () => {
  const budget = LEAST_BUDGET * (MOST_BUDGET / LEAST_BUDGET) ** ($("slider").value / 1000);
  $("budget").value = Math.round(Number(budget.toPrecision(3)));
  go({ budget: $("budget").value }, "later");
});
$("slider").addEventListener("change", () => go({}, "replace"));
$("budget").addEventListener("input", () => go({ budget: $("budget").validity.badInput ? "?" : $("budget").value }, "replace"));
$("format").addEventListener("change", () => go({ format: $("format").value }));
$("as-json").addEventListener("change", () => go({ json: $("as-json").checked ? 1 : null }));
$("now").addEventListener("click", () => {
  go({ reply: null });
  $("context-card").focus();
});
$("copy").addEventListener("click", copy);
