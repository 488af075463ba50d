// The chart and the lanes under it. They share one axis: the messages of a stretch, in order.

import { open } from "./detail.js";
import { counted, number, oneTabStop, redraw, seqs, svg, when } from "./dom.js";
import { go, place } from "./place.js";
import { STATES } from "./rows.js";

const LEFT = 76;
const MARGINS = 86; // of the page and the card, around the timeline
const MESSAGE = 9; // the least width of one
const MOST_MESSAGES = 400;
const CHART = 92;
const LANE = 22;
const PITCH = 27;
const CHAR = 6.6; // about the width of a label's letter

let drawn = {};

export const messagesThatFit = (width) => Math.min(MOST_MESSAGES, Math.max(8, Math.floor((width - MARGINS - LEFT) / MESSAGE)));

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 1.2, 1.6, 2, 3, 4, 5, 6, 7, 8, 10].find((factor) => factor * unit >= value);
}

const short = (value) => value.toLocaleString("en", { notation: "compact", maximumFractionDigits: 1 });
const label = (y, text) => svg("text", { x: 0, y, class: "lane" }, text);

export function drawTimeline(into, view) {
  const width = into.clientWidth;
  if (drawn.view === view && drawn.open === place.open && drawn.width === width) return;
  drawn = { view, open: place.open, width };

  const { stretch, context } = view;
  const { first_seq: first, last_seq: last } = stretch;
  const x = (seq) => LEFT + ((Math.min(Math.max(seq, first), last + 1) - first) / Math.max(1, last - first + 1)) * (width - LEFT);
  const nodes = [];
  let top = 8;
  if (last - first + 1 < stretch.info.total_message_count) {
    nodes.push(...wholeSession(stretch, width));
    top += 30;
  }
  nodes.push(...chart(stretch, context?.token_budget, x, top, width));
  top += CHART + 12;
  for (const [name, spans] of Object.entries(lanes(view))) {
    const inView = spans.filter((one) => one.last_seq >= Math.max(first, one.first_seq) && one.first_seq <= last);
    if (name === "Branches" && !inView.length) continue;
    nodes.push(label(top + 15, name), svg("g", { "aria-label": name, role: "toolbar" }, inView.map((span) => box(span, x, top))));
    top += PITCH;
  }
  redraw(into, svg("svg", { width, height: top - 4 }, nodes));
  for (const lane of into.querySelectorAll("g")) oneTabStop(lane, "[role=button]");
}

// A span that can be opened has `opens`, which is what the address then says.
function lanes({ stretch, context, unwell, branches }) {
  const { units, first_seq: first, last_seq: last } = stretch;
  const anchors = units.filter((unit) => unit.kind === "anchor");
  if (units.length && first > 1 && anchors[0] !== units[0]) anchors.unshift({ first_seq: first, label: "…" });
  const isDegraded = (archive) => unwell.some((one) => one.degraded && one.archive_id === archive.archive_id);
  return {
    Turns: anchors.map((anchor, index) => ({
      first_seq: anchor.first_seq,
      last_seq: (anchors[index + 1]?.first_seq ?? last + 1) - 1,
      class: "turn",
      text: anchor.label,
      title: `Turn: ${anchor.label}`,
      opens: `turn:${anchor.first_seq}`,
    })),
    Steps: units.map((unit) => ({
      ...unit,
      class: unit.kind,
      text: unit.kind === "step" ? unit.label : "",
      title: `${unit.label || "No words"}\n${seqs(unit.first_seq, unit.last_seq)}, ${when(unit.created_at)}`,
      opens: `step:${unit.first_seq}`,
    })),
    Branches: branches.map((branch) => ({
      first_seq: Math.max(1, branch.seq),
      last_seq: Math.max(1, branch.seq),
      class: "fork",
      title: `A branch of ${counted(branch.message_count, "message")}: ${branch.preview}`,
      opens: `branch:${branch.branch_id}`,
    })),
    Archives: [
      ...stretch.archives.map((archive) => ({
        ...archive,
        class: `archive ${isDegraded(archive) ? "pending" : archive.state}`,
        text: archive.archive_id,
        title: `${archive.archive_id}: ${isDegraded(archive) ? "degraded" : archive.state}, ${counted(archive.tokens, "token")}`,
        opens: `archive:${archive.archive_id}`,
      })),
      { ...stretch.bands.at(-1), class: "live", text: "live log", title: "Not archived yet" },
    ],
    "In context": (context?.runs ?? []).map((run) => ({
      ...run,
      class: run.state,
      text: STATES[run.state],
      title: `${seqs(run.first_seq, run.last_seq)}: ${STATES[run.state]}`,
    })),
  };
}

// A Turn or a Step may be named by any of its messages.
function isOpen(span) {
  const [kind, name] = (place.open ?? "").split(":");
  const holds = span.first_seq <= Number(name) && Number(name) <= span.last_seq;
  return span.opens === place.open || (holds && span.opens.startsWith(kind));
}

function box(span, x, top) {
  const width = Math.max(x(span.last_seq + 1) - x(span.first_seq) - 2, 1);
  const letters = Math.floor((width - 12) / CHAR);
  let text = span.text ?? "";
  if (text.length > letters) text = letters > 6 ? `${text.slice(0, letters - 1).trimEnd()}…` : "";
  const pressable = span.opens && {
    role: "button",
    tabindex: -1,
    "data-key": span.opens,
    "aria-current": isOpen(span),
    onclick: () => open(span.opens),
    onkeydown: (event) => {
      if (event.key !== "Enter" && event.key !== " ") return;
      event.preventDefault();
      open(span.opens);
    },
  };
  return svg("svg", { x: x(span.first_seq), y: top, width, height: LANE, class: `span ${span.class}`, ...pressable },
    svg("title", {}, span.title),
    svg("rect", { width, height: LANE, rx: Math.min(4, width / 3) }),
    text && svg("text", { x: 7, y: 15 }, text));
}

function wholeSession(stretch, width) {
  const total = stretch.info.total_message_count;
  const box = (span, attributes) => {
    const size = Math.max(3, ((span.last_seq - span.first_seq + 1) / total) * (width - LEFT));
    const x = Math.min(LEFT + ((span.first_seq - 1) / total) * (width - LEFT), width - size);
    return svg("rect", { x, width: size, rx: 2, ...attributes });
  };
  const jump = (event) => {
    const edges = event.currentTarget.getBoundingClientRect();
    go({ at: Math.max(1, Math.round(((event.clientX - edges.left) / edges.width) * total)) });
  };
  return [
    label(17, "Session"),
    ...stretch.bands
      .filter((band) => band.last_seq >= band.first_seq)
      .map((band) => box(band, { y: 8, height: 10, class: `band ${band.state}` })),
    box(stretch, { y: 3, height: 20, class: "window" }),
    svg("rect", { id: "whole", x: LEFT, y: 0, width: width - LEFT, height: 26, onclick: jump }),
  ];
}

function chart({ sizes, last_seq: last, tokens_now: now, info }, budget, x, top, width) {
  const end = last === info.total_message_count ? now : (sizes.at(-1)?.[1] ?? 0);
  const most = Math.max(10, end, ...sizes.map(([, tokens]) => tokens));
  const ceiling = roundUp(Math.max(most, budget && budget <= most * 2 ? budget : 0) * 1.05);
  const y = (tokens) => top + CHART * (1 - tokens / ceiling);
  const nodes = ["Tokens", "before", "fitting"].map((word, line) => label(top + CHART / 2 - 11 + line * 15, word));
  for (const tokens of [0, ceiling / 2, ceiling]) {
    nodes.push(
      svg("line", { x1: LEFT, x2: width, y1: y(tokens), y2: y(tokens), class: "grid" }),
      svg("text", { x: LEFT - 8, y: y(tokens) + 4, class: "tick" }, short(tokens)),
    );
  }
  if (sizes.length) {
    const steps = sizes.map(([seq, tokens]) => `H${x(seq)}V${y(tokens)}`).join("");
    const line = `M${x(sizes[0][0])},${y(sizes[0][1])}${steps}H${x(last + 1) - 1}V${y(end)}`;
    nodes.push(
      svg("path", { d: `${line}V${y(0)}H${x(sizes[0][0])}Z`, class: "area" }),
      svg("path", { d: line, class: "line" }),
    );
  }
  if (budget && budget <= ceiling) {
    nodes.push(
      svg("line", { x1: LEFT, x2: width, y1: y(budget), y2: y(budget), class: "limit" }),
      svg("text", { x: LEFT + 6, y: Math.max(top + 12, y(budget) - 5), class: "limit" }, `budget ${number(budget)}`),
    );
  }
  for (const [seq, tokens] of sizes) {
    const title = svg("title", {}, `${counted(tokens, "token")} at ${seqs(seq, seq)}, before fitting to a budget`);
    nodes.push(svg("rect", { x: x(seq), y: top, width: x(seq + 1) - x(seq), height: CHART, class: "probe" }, title));
  }
  return nodes;
}
