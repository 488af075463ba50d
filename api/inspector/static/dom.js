// Every node is made here, and a string only ever becomes a text node.

export const $ = (id) => document.getElementById(id);
export const number = (value) => value.toLocaleString("en");
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const seqs = (first, last) =>
  first === last ? `message ${number(first)}` : `messages ${number(first)}–${number(last)}`;

export function when(iso) {
  const date = new Date(iso);
  return isNaN(date) ? iso : date.toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
}

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else node.setAttribute(name, value);
  }
  for (const child of children.flat()) if (child) node.append(child);
  return node;
}

export const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
export const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// It stays focusable while it does nothing, so that the keyboard is not thrown out on reaching the last page.
export function button(words, act, attributes = {}) {
  return html("button", { "data-key": words, "aria-disabled": !act, onclick: act || (() => {}), ...attributes }, words);
}

export function say(node, text) {
  node.hidden = !text;
  node.textContent = text || "";
}

// Replaces what `parent` holds. The focus moves to the new node with the same data-key.
export function redraw(parent, ...children) {
  const key = parent.contains(document.activeElement) && document.activeElement.dataset.key;
  parent.replaceChildren(...children.flat().filter(Boolean));
  if (key) parent.querySelector(`[data-key="${CSS.escape(key)}"]`)?.focus({ preventScroll: true });
}

const drawnFrom = new WeakMap();

// Makes `parent` hold a node for each item. Those of unchanged items stay, with their focus, selection and folds.
export function reconcile(parent, items, draw) {
  const spare = Map.groupBy([...parent.children].reverse(), (node) => drawnFrom.get(node));
  const nodes = items.map((item) => {
    const source = JSON.stringify(item);
    const node = spare.get(source)?.pop() ?? draw(item);
    drawnFrom.set(node, source);
    return node;
  });
  for (const node of [...spare.values()].flat()) node.remove();
  let next = parent.firstElementChild;
  for (const node of nodes) {
    if (node === next) next = next.nextElementSibling;
    else parent.insertBefore(node, next);
  }
}

// Makes the children of `parent` that match `selector` one tab stop, within which the arrows, Home and End move.
export function oneTabStop(parent, selector) {
  const items = [...parent.querySelectorAll(selector)];
  const marked = items.find((item) => item.getAttribute("aria-current") === "true");
  const stop = items.find((item) => item === document.activeElement) ?? marked ?? items[0];
  for (const item of items) item.tabIndex = item === stop ? 0 : -1;
  parent.onkeydown = (event) => {
    const at = items.indexOf(event.target);
    const moves = { ArrowLeft: at - 1, ArrowUp: at - 1, ArrowRight: at + 1, ArrowDown: at + 1, Home: 0, End: items.length - 1 };
    if (!(event.key in moves) || event.altKey || event.metaKey) return;
    event.preventDefault();
    items[moves[event.key]]?.focus();
    oneTabStop(parent, selector);
  };
}
