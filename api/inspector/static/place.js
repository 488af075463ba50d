// Where the reader is. It stands after the address's #, so a link, a reload and Back all lead to the same view.
//
//   account, user, session    whose session
//   at                        the message that the timeline is around; without it, the timeline follows the end
//   open, from                what the right pane has, such as turn:8055, and the message that its page starts at
//   budget, format, json      the context; or with reply, the one that this message answered
//   q, hit                    a search, and the message of the hit that is open

const read = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const listeners = [];

export let place = read();

export const address = (fields) => `#${new URLSearchParams(Object.entries(fields).filter(([, value]) => value))}`;
export const onMove = (listener) => listeners.push(listener);

// `remember` is "push" for a step that Back undoes, "replace" for one that it skips, and "later" during a drag.
export function go(changes, remember = "push") {
  const fields = Object.entries({ ...place, ...changes }).filter(([, value]) => value != null && value !== "");
  place = Object.fromEntries(fields.map(([name, value]) => [name, String(value)]));
  if (remember !== "later" && address(place) !== location.hash) history[`${remember}State`](null, "", address(place));
  for (const listener of listeners) listener();
}

export function leaveFor(fields, remember) {
  place = {};
  go(fields, remember);
}

addEventListener("popstate", () => leaveFor(read(), "later"));
