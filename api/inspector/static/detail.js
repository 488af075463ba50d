// The right pane: a Turn, a Step, an archive or a branch with its messages, or one of the tabs.

import { look } from "./daemon.js";
import { $, button, counted, html, reconcile, redraw, seqs, when } from "./dom.js";
import { go, place } from "./place.js";
import { record, row, STATES } from "./rows.js";
import { drawTabs, TABS } from "./tabs.js";
import { fault, retryButton } from "./troubles.js";

const PAGE_MESSAGES = 50;

let drawn = { what: null, view: null };
let loaded = { query: null, span: null };
let mustReveal = false;

// Opens something that the reader has picked, and brings it into view once it is drawn.
export function open(what, more = {}) {
  mustReveal = true;
  drawn.view = null;
  go({ open: what, from: null, hit: null, ...more });
}

export function clearDetail() {
  drawn = { what: null, view: null };
  loaded = { query: null, span: null };
  for (const id of ["detail-head", "detail"]) $(id).replaceChildren();
}

export async function showDetail(view) {
  const asked = place;
  const what = JSON.stringify([place.open, place.from, place.hit]);
  if (what === drawn.what && view === drawn.view) return;
  const [kind, name] = (place.open ?? "overview").split(":");
  const start = place.from ?? (kind === "step" && Number(name) > PAGE_MESSAGES ? Number(name) - PAGE_MESSAGES / 2 : null);
  const span = Object.hasOwn(TABS, kind) ? null : await load({ kind, name, start }, view.stamp);
  if (asked !== place) return;

  drawTabs(view, kind);
  if (span?.messages) {
    drawSpan(kind, name, span, view);
  } else {
    redraw($("detail-head"));
    if (span) redraw($("detail"), html("p", { class: "empty" }, span.refusal));
    else TABS[kind].draw($("detail"), view);
  }
  for (const pill of $("detail").querySelectorAll(".state")) drawState(pill, view.context);
  if (what !== drawn.what) $("detail").scrollTop = 0;
  if (mustReveal) $("detail-card").scrollIntoView({ block: "nearest" });
  if (mustReveal || what !== drawn.what) $("detail").querySelector("mark")?.scrollIntoView({ block: "nearest" });
  mustReveal = false;
  drawn = { what, view };
}

async function load(query, stamp) {
  const wanted = JSON.stringify([query, stamp]);
  if (wanted === loaded.query) return loaded.span;
  const span = await look("span", query).catch((error) => {
    if (error.status !== 404 && error.status !== 400) throw error;
    return { refusal: `This cannot be opened: ${error.message}.` };
  });
  loaded = { query: wanted, span };
  return span;
}

function drawSpan(kind, name, span, view) {
  const { archive } = span;
  const titles = { turn: "Turn", step: span.messages[0]?.role === "assistant" ? "Step" : "Message", archive: name, branch: `Branch ${name}` };
  const neighbour = (other) => other && (() => open(`${kind}:${other}`, timelineAt(kind, other, span, view)));
  const size = span.tokens != null && counted(span.tokens, "token");
  const facts = [seqs(span.first_seq, span.last_seq), size, archive && when(archive.created_at), archive?.summariser && `summariser: ${archive.summariser}`];
  redraw($("detail-head"),
    html("div", { class: "heading" },
      html("h2", {}, titles[kind]),
      archive && html("span", { class: `pill ${archive.degraded ? "pending" : archive.state}` }, archive.degraded ? "degraded" : archive.state),
      html("span", { class: "buttons last" },
        archive && retryButton(archive),
        button("Previous", neighbour(span.previous)),
        button("Next", neighbour(span.next)))),
    html("p", { class: "soft" }, facts.filter(Boolean).join(" · ")),
    kind === "branch" && html("p", { class: "soft" }, "These were set aside. They are in no context, overview or search."),
    pages(span));

  const verdict = view.context?.verdict;
  const found = verdict && { match: verdict.match, output: verdict.output, offset: verdict.offset };
  const rows = span.messages.map((one) => ({ ...one, kind, found: String(one.seq) === place.hit ? found : null }));
  reconcile($("detail"), archive ? [{ archive }, ...rows] : rows, (item) => (item.archive ? summary(item.archive) : messageRow(item)));
}

// Moves the timeline only when the neighbour is outside it.
function timelineAt(kind, other, span, { stretch }) {
  const seq = other === span.next ? span.last_seq + 1 : span.first_seq - 1;
  const isInView = stretch.first_seq <= seq && seq <= stretch.last_seq;
  return kind === "branch" || isInView ? {} : { at: Math.max(1, seq) };
}

function pages({ first_seq: first, last_seq: last, messages }) {
  const [from, to] = [messages[0]?.seq, messages.at(-1)?.seq];
  if (!messages.length || (from === first && to === last)) return null;
  return html("p", { class: "facts" }, `Showing ${seqs(from, to)}`,
    button("Earlier messages", from > first && (() => go({ from: Math.max(first, from - PAGE_MESSAGES) })), { class: "link" }),
    button("Later messages", to < last && (() => go({ from: to + 1 })), { class: "link" }));
}

export function messageRow(message) {
  if (message.kind === "branch") return row(message);
  const state = html("span", { class: "state", "data-seq": message.seq, "data-named-pin": message.is_named_pin });
  const words = message.has_recall ? "What it answered, with recall" : "What it answered";
  return row(message, state, message.role === "assistant" && button(words, () => showAnswered(message.seq), { class: "link" }));
}

function showAnswered(seq) {
  go({ reply: seq });
  $("context-card").scrollIntoView({ block: "nearest" });
}

// The label of a message follows the context on the left, without the message being drawn again.
function drawState(pill, context) {
  const seq = Number(pill.dataset.seq);
  let state = context?.runs.find((run) => run.first_seq <= seq && seq <= run.last_seq)?.state;
  if (state === "summarised" && pill.dataset.namedPin === "true") state = "retired";
  const isPreview = state === "raw" && pill.closest(".message").querySelector(".paged");
  pill.className = state ? `state pill ${state}` : "state";
  pill.textContent = isPreview ? "preview shown" : (STATES[state] ?? "");
}

function summary(archive) {
  const hidden = archive.reset ? "A reset ends here." : !archive.working_memory && "Working memory was off.";
  const memories = archive.memories.map((one) => `- ${one.text}`).join("\n");
  const text = [archive.overview, archive.checkpoint && `## Checkpoint\n${archive.checkpoint}`, memories && `## Memories\n${memories}`];
  return html("div", {},
    (archive.state === "failed" || archive.degraded) && html("p", { class: "banner" }, fault(archive)),
    archive.overview
      ? html("details", {}, html("summary", {}, "The overview that covers it"), record(text.join("\n")))
      : html("p", { class: "soft" }, hidden || "It has no overview yet, so its messages stay in context."));
}

$("jump").addEventListener("submit", () => open(`step:${$("seq").valueAsNumber}`, { at: $("seq").valueAsNumber }));
