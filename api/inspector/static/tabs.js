// What a context holds besides its messages, and the session's branches. Each is a tab of the right pane.

import { messageRow, open } from "./detail.js";
import { $, button, counted, html, number, reconcile, redraw, when } from "./dom.js";
import { place } from "./place.js";
import { record } from "./rows.js";

export const TABS = {
  overview: { title: "Overview", draw: drawOverview },
  recalled: { title: "Recalled", draw: drawRecalled, count: ({ context }) => context?.recalled.length },
  pins: { title: "Pins", draw: drawPins, count: ({ context }) => context?.pins.length },
  branches: { title: "Branches", draw: drawBranches, count: ({ branches }) => branches.length },
};

export function drawTabs(view, current) {
  redraw($("tabs"), Object.entries(TABS).map(([name, { title, count }]) => {
    const words = count?.(view) ? `${title} ${number(count(view))}` : title;
    return button(words, () => open(name), { "data-key": name, "aria-current": name === current });
  }));
}

function drawList(into, items, draw, whenEmpty) {
  if (items?.length) reconcile(into, items, draw);
  else redraw(into, html("p", { class: "empty" }, items ? whenEmpty : "There is no context to take this from."));
}

function drawOverview(into, { context }) {
  const texts = context && [context.overview, context.checkpoint && `## Checkpoint\n${context.checkpoint}`].filter(Boolean);
  drawList(into, texts, (text) => html("div", {}, record(text)),
    "This context has no overview. Pick a Turn, a Step or an archive in the timeline to read it.");
}

function drawRecalled(into, { context }) {
  const queries = context && [...Map.groupBy(context.recalled, (one) => one.query_id).values()];
  drawList(into, queries, (excerpts) =>
    html("div", {},
      html("h4", {}, "For the query"),
      html("p", { class: "query" }, excerpts[0].query),
      excerpts.map((one) => html("p", { class: "item" },
        one.text, one.session_id !== place.session && html("span", { class: "soft" }, ` (from ${one.session_id})`)))),
    "Nothing is recalled in this context. For an earlier query, open its reply and choose “What it answered”.");
}

function drawPins(into, { context }) {
  drawList(into, context?.pins, messageRow, "Nothing is pinned in this context.");
}

function drawBranches(into, { branches }) {
  drawList(into, branches.toReversed(), (branch) =>
    html("button", { class: "branch", onclick: () => open(`branch:${branch.branch_id}`, { at: branch.seq || 1 }) },
      html("b", {}, `${counted(branch.message_count, "message")} ${branch.seq ? `after #${number(branch.seq)}` : "from the start"}`),
      html("span", { class: "soft" }, ` set aside ${when(branch.created_at)}`),
      html("p", {}, branch.preview)),
    "Nothing has been set aside by an edit, a regeneration or a removal.");
}
