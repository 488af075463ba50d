// One open session. A reply that arrives after another has been opened is dropped.

import { ask, oneAtATime } from "./daemon.js";
import { $, counted, html, number, seqs, when } from "./dom.js";
import { archive, messages } from "./messages.js";
import { drawTimeline, STATES } from "./timeline.js";

const LEAST_BUDGET = 100;
const MOST_BUDGET = 1_000_000;
const DEFAULT_BUDGET = 128_000;
const POLL_MS = 1500;

let view = null;

const look = (at, what, query, body) => ask(`/inspector/api/${what}`, { session_id: at.id, ...query }, body);

export function closeSession() {
  view = null;
  $("session").hidden = true;
}

export async function openSession(id) {
  const at = (view = { id, around: null, runs: [], selected: null });
  $("session").hidden = true;
  const stretch = await look(at, "timeline");
  if (at !== view) return;
  for (const name of ["hits", "context", "shares", "used"]) $(name).replaceChildren();
  $("query").value = "";
  $("detail").replaceChildren(html("p", { class: "empty" }, "Pick a Turn, a Step or an archive in the timeline."));
  at.budget = stretch.info.token_budget ?? DEFAULT_BUDGET;
  $("session").hidden = false;
  show(at, stretch);
  setBudget(at.budget);
  const newest = stretch.archives.findLast((one) => one.state === "completed") ?? stretch.archives.at(-1);
  if (newest) await showArchive(newest.archive_id);
}

async function refresh(onlyIfChanged = false) {
  const at = view;
  const { around } = at;
  const stretch = await look(at, "timeline", { around });
  if (at !== view || around !== at.around) return;
  const state = (one) => JSON.stringify([one.bands, one.info.last_error]);
  if (onlyIfChanged && state(stretch) === state(at.stretch)) return;
  show(at, stretch);
  await Promise.all([loadContext(), typeof at.selected === "string" && showArchive(at.selected)]);
}

async function jump(seq) {
  const at = view;
  at.around = seq;
  const stretch = await look(at, "timeline", { around: seq });
  if (at === view && at.around === seq) show(at, stretch);
}

function show(at, stretch) {
  const { info, first_seq: first, last_seq: last } = (at.stretch = stretch);
  const figures = {
    Messages: info.total_message_count,
    Live: info.message_count,
    Archives: stretch.archive_count,
    Uncovered: info.uncovered_archives,
    "Tokens before fitting": stretch.tokens_now,
  };
  $("title").textContent = at.id;
  $("subtitle").textContent = `Changed ${when(info.updated_at)} · auto commit ${info.auto_commit_policy ? "on" : "off"}`;
  $("figures").replaceChildren(...Object.entries(figures).map(([name, value]) =>
    html("div", {}, html("dt", {}, name), html("dd", {}, number(value)))));
  $("failure").hidden = !info.last_error;
  $("failure-text").textContent = `Summarising failed: ${info.last_error}. Its messages stay in context until it works.`;
  $("gaps").hidden = !info.gaps.length;
  $("gaps").replaceChildren(html("div", {}, info.gaps.map((gap) =>
    html("p", {}, `${gap.where}: ${gap.cause}`, gap.first_seq && ` (${seqs(gap.first_seq, gap.last_seq)})`))));
  $("range").textContent = last ? seqs(first, last) : "no messages yet";
  $("earlier").disabled = first === 1;
  $("later").disabled = last === info.total_message_count;
  $("paging").hidden = $("earlier").disabled && $("later").disabled;
  at.most ??= Math.max(at.budget, Math.min(MOST_BUDGET, Math.max(1000, stretch.tokens_now * 2)));
  draw();
}

function draw() {
  if (view?.stretch) drawTimeline($("timeline"), view, { jump, archive: showArchive, unit: showUnit });
}

function setBudget(budget) {
  if (!Number.isSafeInteger(budget) || budget < 1) return;
  view.budget = budget;
  $("budget").value = budget;
  $("slider").value = (1000 * Math.log(budget / LEAST_BUDGET)) / Math.log(view.most / LEAST_BUDGET);
  loadContext();
}

const loadContext = oneAtATime(async () => {
  const at = view;
  if (!at?.stretch) return;
  const { budget } = at;
  const format = $("format").value;
  const asJson = $("as-json").checked;
  const found = await look(at, "context", { token_budget: budget, format }).catch((error) => {
    if (!error.details?.minimum) throw error;
    return { runs: [], minimum: error.details.minimum };
  });
  if (at !== view) return;
  at.runs = found.runs;
  draw();
  $("shares").replaceChildren(...Object.entries(STATES).flatMap(([state, words]) => {
    const count = at.runs.reduce((sum, run) => sum + (run.state === state ? run.last_seq - run.first_seq + 1 : 0), 0);
    const rare = !count && (state === "hidden" || state === "reset");
    return rare ? [] : [html("span", {}, html("i", { class: state }), html("b", {}, number(count)), ` ${words}`)];
  }));
  const { context, minimum } = found;
  $("used").textContent = context ? `${number(context.estimatedTokens)} of ${counted(budget, "token")}` : "";
  if (!context) {
    return $("context").replaceChildren(html("p", { class: "empty" }, `The shortest context takes ${counted(minimum, "token")}.`));
  }
  const overview = context.latest_archive_overview;
  const apart = [
    context.system && { role: "system", content: context.system },
    format === "native" && overview && { role: "overview", content: overview },
  ];
  const records = { overview, checkpoint: found.checkpoint };
  $("context").replaceChildren(...messages([...apart.filter(Boolean), ...context.messages], { asJson, records }));
});

async function select(selected, what, query, render) {
  const at = view;
  at.selected = selected;
  const found = await look(at, what, query);
  if (at !== view || at.selected !== selected) return;
  $("detail").replaceChildren(...render(found));
  $("detail").scrollTop = 0;
  draw();
}

const showArchive = (id) => select(id, "archive", { archive_id: id }, archive);

function showUnit({ first_seq: first, last_seq: last }) {
  const state = view.runs.find((run) => run.first_seq <= first && first <= run.last_seq)?.state;
  return select(first, "messages", { seq: first, count: last - first + 1 }, (found) => [
    html("div", { class: "heading" },
      html("h2", {}, seqs(first, last).replace("m", "M")),
      state && html("span", { class: `pill ${state}` }, STATES[state])),
    ...messages(found),
  ]);
}

async function showHit(hit) {
  const at = view;
  const [{ seq }] = await look(at, "messages", { message_id: hit.message_id });
  if (at === view) await jump(seq);
  if (at !== view) return;
  const unit = at.stretch.units.find((one) => one.first_seq <= seq && seq <= one.last_seq);
  await showUnit(unit ?? { first_seq: seq, last_seq: seq });
}

async function search(event) {
  event.preventDefault();
  const at = view;
  const q = $("query").value.trim();
  if (!q) return;
  $("hits").replaceChildren(html("p", { class: "soft" }, "Searching… The first search of a long history indexes it."));
  const { hits } = await ask("/api/v1/search", {}, { q, session_id: at.id, limit: 20 });
  if (at !== view || q !== $("query").value.trim()) return;
  const buttons = hits.map((hit) =>
    html("button", { class: "hit", onclick: () => showHit(hit) }, html("b", {}, hit.role ?? hit.kind), hit.snippet));
  $("hits").replaceChildren(...(hits.length ? buttons : [html("p", { class: "soft" }, "Nothing matches.")]));
}

function turnPage(direction) {
  const { first_seq: first, last_seq: last } = view.stretch;
  return jump(Math.max(1, Math.floor((first + last) / 2) + direction * (last - first + 1)));
}

$("slider").addEventListener("input", () => {
  const budget = LEAST_BUDGET * (view.most / LEAST_BUDGET) ** ($("slider").value / 1000);
  $("budget").value = view.budget = Math.round(Number(budget.toPrecision(3)));
  loadContext();
});
$("budget").addEventListener("input", () => setBudget($("budget").valueAsNumber));
$("format").addEventListener("change", loadContext);
$("as-json").addEventListener("change", loadContext);
$("search").addEventListener("submit", search);
$("query").addEventListener("input", () => $("query").value || $("hits").replaceChildren());
$("earlier").addEventListener("click", () => turnPage(-1));
$("later").addEventListener("click", () => turnPage(1));
$("refresh").addEventListener("click", () => refresh());
$("retry").addEventListener("click", () => look(view, "retry", {}, {}).then(() => view?.stretch && refresh()));
addEventListener("resize", draw);
setInterval(oneAtATime(() => !document.hidden && view?.stretch?.info.uncovered_archives && refresh(true)), POLL_MS);
