// The chart and the lanes under it. They share one axis: the messages of a stretch, in order.

import { counted, number, seqs, svg, when } from "./dom.js";

export const STATES = {
  raw: "shown",
  shortened: "shortened",
  left_out: "left out",
  summarised: "summarised",
  hidden: "hidden",
  reset: "reset",
};

const LEFT = 96;
const CHART = 128;
const LANE = 22;
const PITCH = 28;
const CHAR = 6.6; // about the width of a label's letter

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 1.2, 1.6, 2, 3, 4, 5, 6, 7, 8, 10].find((factor) => factor * unit >= value);
}

const short = (value) => value.toLocaleString("en", { notation: "compact", maximumFractionDigits: 1 });
const label = (y, text) => svg("text", { x: 0, y, class: "lane" }, text);

export function drawTimeline(into, { stretch, runs, budget, selected }, on) {
  const { first_seq: first, last_seq: last } = stretch;
  const total = stretch.info.total_message_count;
  const width = Math.max(into.clientWidth, 320);
  const x = (seq) => LEFT + ((Math.min(Math.max(seq, first), last + 1) - first) / (last - first + 1)) * (width - LEFT);
  const nodes = [];
  let top = 8;

  if (last - first + 1 < total) {
    nodes.push(...wholeSession(stretch, width, on));
    top += 34;
  }
  nodes.push(...chart(stretch, budget, x, top, width));
  top += CHART + 12;

  function lane(name, spans) {
    nodes.push(label(top + 15, name));
    for (const span of spans.filter((one) => one.last_seq >= Math.max(first, one.first_seq) && one.first_seq <= last)) {
      const room = x(span.last_seq + 1) - x(span.first_seq);
      const size = Math.max(room - (room > 8 ? 2 : 0.6), 1);
      const letters = Math.floor((size - 12) / CHAR);
      const text = span.text ?? "";
      const shown = text.length <= letters ? text : letters > 6 ? `${text.slice(0, letters - 1).trimEnd()}…` : "";
      const box = svg("svg", { x: x(span.first_seq), y: top, width: size, height: LANE },
        svg("title", {}, `${span.title}\n${seqs(span.first_seq, span.last_seq)}`),
        svg("rect", { width: size, height: LANE, rx: Math.min(4, size / 3) }),
        shown && svg("text", { x: 7, y: 15 }, shown));
      box.setAttribute("class", `span ${span.class}${span.id && span.id === selected ? " selected" : ""}`);
      if (span.open) {
        box.setAttribute("role", "button");
        box.setAttribute("tabindex", 0);
        box.addEventListener("click", span.open);
        box.addEventListener("keydown", (event) => event.key === "Enter" && span.open());
      }
      nodes.push(box);
    }
    top += PITCH;
  }

  const { units } = stretch;
  const anchors = units.filter((unit) => unit.kind === "anchor");
  const ofUnit = (unit) => ({
    ...unit,
    id: unit.first_seq,
    class: unit.kind,
    title: `${unit.label}\n${counted(unit.tokens, "token")}, ${when(unit.created_at)}`,
    open: () => on.unit(unit),
  });
  lane("Turns", anchors.map((anchor, index) => ({
    ...ofUnit(anchor),
    last_seq: (anchors[index + 1]?.first_seq ?? last + 1) - 1,
    class: "turn",
    text: anchor.label,
  })));
  lane("Steps", units.map((unit) => ({ ...ofUnit(unit), text: unit.kind === "step" ? unit.label : "" })));
  lane("Archives", [
    ...stretch.archives.map((archive) => ({
      ...archive,
      id: archive.archive_id,
      class: `archive ${archive.state}`,
      text: x(archive.last_seq + 1) - x(archive.first_seq) > 90 ? archive.archive_id : archive.archive_id.slice(8),
      title: `${archive.archive_id}: ${archive.state}, ${counted(archive.tokens, "token")}`,
      open: () => on.archive(archive.archive_id),
    })),
    { ...stretch.bands.at(-1), class: "live", text: "live log", title: "Not archived yet" },
  ]);
  lane("At this budget", runs.map((run) => ({
    ...run,
    class: run.state,
    text: STATES[run.state],
    title: STATES[run.state],
  })));
  into.replaceChildren(svg("svg", { width, height: top - 4 }, nodes));
}

function wholeSession(stretch, width, on) {
  const total = stretch.info.total_message_count;
  const box = (span, attributes) => {
    const size = Math.max(3, ((span.last_seq - span.first_seq + 1) / total) * (width - LEFT));
    const x = Math.min(LEFT + ((span.first_seq - 1) / total) * (width - LEFT), width - size);
    return svg("rect", { x, width: size, rx: 2, ...attributes });
  };
  const jump = (event) => {
    const edges = event.currentTarget.getBoundingClientRect();
    on.jump(Math.max(1, Math.round(((event.clientX - edges.left) / edges.width) * total)));
  };
  return [
    label(17, "Whole session"),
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
  const ceiling = roundUp(Math.max(most, budget <= most * 2 ? budget : 0) * 1.05);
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
  if (budget <= ceiling) {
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
