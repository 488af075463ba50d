// One open session. Its figures, timeline and context come from one read, which is repeated when its stamp changes.

import { budgetFault, drawContext } from "./context.js";
import { look } from "./daemon.js";
import { clearDetail, showDetail } from "./detail.js";
import { $, html, number, redraw, seqs, when } from "./dom.js";
import { go, place } from "./place.js";
import { forgetFolds } from "./rows.js";
import { showSearch } from "./search.js";
import { drawTimeline, messagesThatFit } from "./timeline.js";
import { drawTroubles, retries } from "./troubles.js";

const POLL_PATIENCE_MS = 10_000;

let opened = null; // which session the panes hold
let view = null;
let viewQuery = null;
let setAside = null; // the usage on branches, and the incarnation that it is of

const whose = () => JSON.stringify([place.account, place.user, place.session]);

export function closeSession() {
  view = null;
  $("session").hidden = true;
}

function wanted() {
  return {
    around: place.at,
    size: messagesThatFit(document.querySelector("main").clientWidth),
    token_budget: budgetFault() ? null : place.budget,
    format: place.format,
    reply: place.reply,
    as_json: place.json,
    q: place.hit && place.q,
    hit: place.hit,
  };
}

export async function showSession() {
  const session = whose();
  if (session !== opened) {
    closeSession();
    clearDetail();
    forgetFolds();
    $("context").replaceChildren();
    opened = session;
  }
  const asked = place;
  const query = JSON.stringify([wanted(), budgetFault(), retries()]);
  let isStale = !view || query !== viewQuery;
  $("session").setAttribute("aria-busy", isStale);
  isStale ||= (await look("stamp", {}, { patience: POLL_PATIENCE_MS })) !== view.stamp;
  if (isStale && asked === place) {
    const found = await look("timeline", wanted());
    if (session === whose()) found.branch_usage = await branchUsage(session, found);
    if (session !== whose()) return;
    [view, viewQuery] = [found, query];
  }
  if (!view || query !== viewQuery || query !== JSON.stringify([wanted(), budgetFault(), retries()])) return;
  if (budgetFault()) view = { ...view, context: null, why_none: budgetFault() };
  $("session").hidden = false;
  if (isStale) {
    drawHeader(view);
    drawTroubles(view);
    drawContext(view);
  }
  drawTimeline($("timeline"), view);
  $("session").setAttribute("aria-busy", false);
  showSearch(view);
  await showDetail(view);
}

async function branchUsage(session, { branches, stretch }) {
  if (!branches.length) return null;
  const of = JSON.stringify([session, stretch.info.incarnation]);
  if (setAside?.of !== of) setAside = { of, usage: await look("branch-usage") };
  return setAside.usage;
}

function drawHeader({ stretch, redactions, branch_usage: onBranches }) {
  const { info, first_seq: first, last_seq: last } = stretch;
  const { usage } = info;
  const figures = {
    Messages: number(info.total_message_count),
    Live: number(info.message_count),
    Archives: number(stretch.archive_count),
    Uncovered: number(info.uncovered_archives),
    "Tokens before fitting": number(stretch.tokens_now),
    "Provider's input": usage.input_tokens && number(usage.input_tokens),
    Cached: usage.input_tokens && `${Math.round((100 * usage.cached_tokens) / usage.input_tokens)}%`,
    Output: usage.output_tokens && number(usage.output_tokens),
    "Also on branches": onBranches?.input_tokens && `${number(onBranches.input_tokens)} in, ${number(onBranches.output_tokens)} out`,
    Redactions: redactions && number(redactions),
  };
  const facts = [
    info.title && info.session_id,
    `Changed ${when(info.updated_at)}`,
    info.model,
    `auto commit ${info.auto_commit_policy ? "on" : "off"}`,
    info.forked_from && `forked from ${info.forked_from}`,
  ];
  $("title").textContent = info.title || info.session_id;
  $("subtitle").textContent = facts.filter(Boolean).join(" · ");
  redraw($("figures"), Object.entries(figures).map(([name, value]) =>
    value && html("div", {}, html("dt", {}, name), html("dd", {}, value))));
  $("range").textContent = last ? seqs(first, last) : "no messages yet";
  $("seq").max = info.total_message_count;
  for (const id of ["start", "earlier"]) $(id).setAttribute("aria-disabled", first === 1);
  for (const id of ["later", "end"]) $(id).setAttribute("aria-disabled", last === info.total_message_count);
}

function turnPage(direction) {
  const { first_seq: first, last_seq: last, info } = view.stretch;
  const size = last - first + 1;
  const middle = last - Math.floor(size / 2) + direction * size;
  go({ at: middle + size / 2 >= info.total_message_count ? null : Math.max(1, middle) });
}

$("start").addEventListener("click", () => go({ at: 1 }));
$("end").addEventListener("click", () => go({ at: null }));
$("earlier").addEventListener("click", () => turnPage(-1));
$("later").addEventListener("click", () => turnPage(1));
