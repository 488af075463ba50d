// Choosing an account, a user and a session.

import { ask } from "./daemon.js";
import { $, html, oneTabStop, reconcile, when } from "./dom.js";
import { address, go, leaveFor, place } from "./place.js";

const PAGE = 100;
const FRESH_MS = 5000;

let limit = PAGE;
let listed = { sessions: [], has_more: false };
let listedFor = { owner: "", query: "", at: 0 };

// Whose sessions to show: as the address says if the key allows that, and otherwise somebody who has some.
export function ownerFor({ account, user, role, users }) {
  if (role !== "root") return { account, user };
  const named = users.filter((one) => one[0] === (place.account ?? one[0]) && one[1] === (place.user ?? one[1]));
  const best = named.find((one) => one[0] === account && one[1] === user) ?? named[0];
  return { account: place.account ?? best?.[0] ?? account, user: place.user ?? best?.[1] ?? user };
}

export function drawOwners({ role, users, has_more: hasMore }) {
  const choices = {
    account: users.map(([account]) => account),
    user: users.filter(([account]) => account === place.account).map(([, user]) => user),
  };
  for (const [field, names] of Object.entries(choices)) {
    reconcile($(field), [...new Set([...names, place[field]])], (name) => html("option", { value: name }, name));
    Object.assign($(field), { value: place[field], disabled: role !== "root" });
  }
  $("someone-else").hidden = !hasMore;
  $("chooser").hidden = false;
}

// Returns the id of the most recently active. `refreshOwners` is called whenever the list has grown old.
export async function listSessions(refreshOwners) {
  const owner = JSON.stringify([place.account, place.user]);
  if (owner !== listedFor.owner) {
    $("session-filter").value = "";
    $("sessions").replaceChildren();
    limit = PAGE;
  }
  const query = { q: $("session-filter").value.trim(), limit };
  const isOld = owner !== listedFor.owner || Date.now() - listedFor.at > FRESH_MS;
  if (isOld || JSON.stringify(query) !== listedFor.query) {
    [listed] = await Promise.all([ask("/inspector/api/sessions", query), isOld && refreshOwners()]);
    listedFor = { owner, query: JSON.stringify(query), at: Date.now() };
  }
  if (owner !== JSON.stringify([place.account, place.user])) return undefined;
  drawSessions();
  return listed.sessions[0]?.session_id;
}

function drawSessions() {
  const { account, user } = place;
  reconcile($("sessions"), listed.sessions.map(({ session_id: session, title }) => ({ session, title })), ({ session, title }) =>
    html("a", { href: address({ account, user, session }), title: session }, html("b", {}, title || session), html("span", {})));
  listed.sessions.forEach((entry, index) => {
    const link = $("sessions").children[index];
    link.setAttribute("aria-current", entry.session_id === place.session);
    link.lastChild.textContent = when(entry.active_at);
  });
  oneTabStop($("sessions"), "a");
  $("more-sessions").hidden = !listed.has_more;
}

$("account").addEventListener("change", () => leaveFor({ account: $("account").value }));
$("user").addEventListener("change", () => leaveFor({ account: place.account, user: $("user").value }));
$("someone-else").addEventListener("click", () => {
  const account = prompt("Account", place.account);
  const user = account && prompt("User");
  if (user) leaveFor({ account, user });
});
$("session-filter").addEventListener("input", () => go({}, "later"));
$("more-sessions").addEventListener("click", () => {
  limit = listed.sessions.length + PAGE;
  go({}, "later");
});
