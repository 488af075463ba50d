// Searching a session, and what `--explain` says of the hit that is open.

import { UNFITTED } from "./context.js";
import { ask, inWords, look } from "./daemon.js";
import { open } from "./detail.js";
import { $, html, oneTabStop, redraw } from "./dom.js";
import { go, place } from "./place.js";

const INDEXING_PATIENCE_MS = 120_000;
const BEFORE_MATCH_CHARS = 14;

let searched = null;

const note = (text) => redraw($("hits"), html("p", { class: "soft" }, text));

export function showSearch({ context, stretch, is_unfitted: isUnfitted }) {
  drawVerdict(context, isUnfitted);
  // An edit or a redaction starts a new incarnation, after which old hits may quote what is gone.
  const wanted = JSON.stringify([place.account, place.user, place.session, place.q, stretch.info.incarnation]);
  if (wanted === searched) return;
  searched = wanted;
  $("query").value = place.q ?? "";
  if (place.q) search(place.q, wanted);
  else $("hits").replaceChildren();
}

function drawVerdict(context, isUnfitted) {
  const verdict = context?.verdict;
  $("verdict").hidden = !place.hit || !context;
  $("verdict").className = verdict?.in_context === false && !isUnfitted ? "note failed" : "note";
  let text = verdict?.lines.join(" ") ?? "No verdict: this message lacks those exact words, or came after this context.";
  if (verdict && isUnfitted) text = `${UNFITTED} Once a request is fitted: ${text}`;
  if ($("verdict").textContent !== text) $("verdict").textContent = text;
}

async function search(q, wanted) {
  note("Searching… The first search of a long history indexes it.");
  const body = { q, session_id: place.session, limit: 20 };
  try {
    const { hits } = await ask("/api/v1/search", {}, { body, patience: INDEXING_PATIENCE_MS });
    if (wanted !== searched) return;
    if (!hits.length) return note("Nothing matches.");
    redraw($("hits"), hits.map((hit) =>
      html("button", { class: "hit", onclick: () => openHit(hit) }, html("b", {}, hit.role ?? hit.kind), fromMatch(hit.snippet, q))));
    oneTabStop($("hits"), "button");
  } catch (error) {
    if (wanted === searched) note(`The search failed. ${inWords(error)}`);
  }
}

// The snippet from just before the query or its longest word, so that one line has the match.
function fromMatch(snippet, q) {
  const words = q.split(/\s+/).sort((one, other) => other.length - one.length);
  const patterns = [q, ...words].map((text) => new RegExp(text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "i"));
  const match = patterns.map((pattern) => pattern.exec(snippet)).find(Boolean);
  if (!match) return [snippet];
  const start = Math.max(0, match.index - BEFORE_MATCH_CHARS);
  const before = `${start ? "…" : ""}${snippet.slice(start, match.index)}`;
  return [before, html("mark", {}, match[0]), snippet.slice(match.index + match[0].length)];
}

async function openHit(hit) {
  const { session } = place;
  try {
    const seq = await look("seq", { message_id: hit.message_id });
    if (session === place.session) open(`step:${seq}`, { at: seq, hit: seq });
  } catch (error) {
    note(`That hit cannot be opened. ${inWords(error)}`);
  }
}

$("search").addEventListener("submit", () => {
  searched = null;
  go({ q: $("query").value.trim(), hit: null });
});
$("query").addEventListener("input", () => $("query").value || go({ q: null, hit: null }, "replace"));
