// Messages as rows. The daemon has already made each into pieces of plain text.

import { inWords, look } from "./daemon.js";
import { button, counted, html, number, redraw } from "./dom.js";

export const STATES = {
  raw: "shown",
  shortened: "shortened",
  left_out: "left out",
  summarised: "summarised",
  hidden: "hidden",
  reset: "reset",
  retired: "retired",
};

const FOLDED_CHARS = 600;
const KNOWN_BY_CHARS = 200; // a text is known by its start, so that an overview stays unfolded when it is rewritten
const BEFORE_MATCH_CHARS = 300;

const unfolded = new Set();

export const forgetFolds = () => unfolded.clear();

// `found` is a search's match in this message: its text, and if it is in a stored output, which and where.
export function row({ role, tags, pieces, seq, tokens, usage, found }, ...actions) {
  return html("article", { class: "message", "data-role": role },
    html("div", { class: "who" },
      html("b", {}, role),
      seq && `#${number(seq)}`,
      tags.map((tag) => html("span", { class: "tag" }, tag))),
    html("div", { class: "said" },
      pieces.flatMap((one) => piece(one, found)),
      seq && html("p", { class: "facts" }, counted(tokens, "token"), usage && ` · ${usageInWords(usage)}`, actions)));
}

function usageInWords({ input_tokens: input = 0, cached_tokens: cached = 0, output_tokens: output = 0 }) {
  const read = input ? `${number(input)} in (${Math.round((100 * cached) / input)}% cached), ` : "";
  return `the provider counted ${read}${number(output)} out`;
}

function piece({ kind, text, label, url, output }, found) {
  const heading = label && html("p", { class: "label" }, label);
  if (kind === "picture") return [heading, html("img", { src: url, alt: label })];
  if (output) return [heading, storedOutput(text, output, found)];
  if (!text) return [heading || html("p", { class: "label" }, "Empty")];
  return [heading, ...folded(kind, text, found?.match)];
}

function marked(text, match) {
  const at = match ? text.indexOf(match) : -1;
  if (at < 0) return [text];
  return [text.slice(0, at), html("mark", {}, match), text.slice(at + match.length)];
}

function folded(kind, text, match) {
  const node = html("div", { class: `piece ${kind}` }, marked(text, match));
  if (text.length <= FOLDED_CHARS) return [node];
  const name = text.slice(0, KNOWN_BY_CHARS);
  const toggle = html("button", { class: "link", onclick: () => show(node.classList.contains("folded")) });
  function show(whole) {
    unfolded[whole ? "add" : "delete"](name);
    node.classList.toggle("folded", !whole);
    node.replaceChildren(...(whole ? marked(text, match) : [text.slice(0, FOLDED_CHARS)]));
    toggle.textContent = whole ? "Show less" : `Show all ${number(text.length)} characters`;
  }
  show(unfolded.has(name) || Boolean(match && text.includes(match)));
  return [node, toggle];
}

// The preview that a context has, and on request the whole output, a page at a time.
function storedOutput(preview, { id, chars }, found) {
  const node = html("div", { class: "said" });
  const link = (words, act, key = words) => button(words, act, { class: "link", "data-key": key });

  function showPreview() {
    redraw(node,
      html("p", { class: "label" }, `Stored aside as ${id}. This is its preview.`),
      html("div", { class: "piece result paged" }, marked(preview, found?.match)),
      link(`Show all ${number(chars)} characters`, () => showPage(0), "whole"));
  }

  async function showPage(offset) {
    let page;
    try {
      page = await look("output", { tool_result_id: id, offset });
    } catch (error) {
      return redraw(node, html("p", { class: "banner" }, inWords(error)), link("Try again", () => showPage(offset), "whole"));
    }
    const end = Math.min(offset + page.limit, page.total_chars);
    redraw(node,
      html("p", { class: "label" }, `${id}: characters ${number(offset + 1)}–${number(end)} of ${number(page.total_chars)}`),
      html("div", { class: "piece result paged" }, marked(page.content, found?.match)),
      html("p", { class: "facts" },
        link("Previous page", offset > 0 && (() => showPage(Math.max(0, offset - page.limit)))),
        link("Next page", page.has_more && (() => showPage(end))),
        link("Show the preview", showPreview, "whole")));
    node.querySelector("mark")?.scrollIntoView({ block: "nearest" });
  }

  showPreview();
  if (found?.output === id) showPage(Math.max(0, found.offset - BEFORE_MATCH_CHARS));
  return node;
}

// An overview or a checkpoint, which is Markdown of headings and items.
export function record(text) {
  return text.split("\n").filter((line) => line.trim()).map((line) =>
    line.startsWith("## ")
      ? html("h4", {}, line.slice(3))
      : html("p", { class: line.startsWith("- ") ? "item" : "soft" }, line.replace(/^- /, "")));
}
