// Signing in, and choosing a user and a session. The choice stands after the address's #, so it can be linked to.

import { ask, hasKey, keepKey, oneAtATime, owner, Refusal } from "./daemon.js";
import { $, html, when } from "./dom.js";
import { closeSession, openSession } from "./session.js";

const PAGE = 100;

let listed = [];

const chosen = () => new URLSearchParams(location.hash.slice(1));
const address = (choice) => `#${new URLSearchParams(Object.entries(choice).filter(([, value]) => value))}`;

async function listSessions(more = false) {
  const prefix = $("session-filter").value;
  const letters = [...prefix];
  const last = letters.pop();
  // The daemon lists ids after a given one, so this names one that sorts just before the prefix.
  const before = last && `${letters.join("")}${String.fromCodePoint(last.codePointAt(0) - 1)}\u{10ffff}`;
  const page = await ask("/api/v1/sessions", { limit: PAGE, after: more ? listed.at(-1).session_id : before });
  const matching = page.filter((entry) => entry.session_id.startsWith(prefix));
  listed = more ? [...listed, ...matching] : matching;
  $("more-sessions").hidden = matching.length < PAGE;
  drawSessions();
}

function drawSessions() {
  const open = chosen().get("session");
  $("sessions").replaceChildren(...listed.map(({ session_id: session, mod_time: changed }) =>
    html("a", { href: address({ ...owner, session }), "aria-current": session === open },
      html("b", {}, session), when(changed))));
}

const route = oneAtATime(async () => {
  const choice = chosen();
  const wanted = { account: choice.get("account") ?? "", user: choice.get("user") ?? "" };
  $("problem").hidden = true;
  closeSession();
  if (!owner.user || wanted.account !== owner.account || wanted.user !== owner.user) {
    Object.assign(owner, wanted);
    $("sessions").replaceChildren();
    const { account, user, role, users } = await ask("/inspector/api/caller");
    Object.assign(owner, { account, user: wanted.user || users.includes(user) ? user : (users[0] ?? user) });
    $("sign-in").hidden = true;
    for (const field of ["account", "user"]) Object.assign($(field), { value: owner[field], disabled: role !== "root" });
    $("users").replaceChildren(...users.map((name) => html("option", { value: name })));
    $("session-filter").value = "";
    await listSessions();
  }
  const newest = listed.reduce((best, entry) => (best?.mod_time > entry.mod_time ? best : entry), null);
  const session = choice.get("session") ?? newest?.session_id;
  $("nothing").hidden = Boolean(session);
  if (!session || String(choice) !== String(chosen())) return;
  history.replaceState(null, "", address({ ...owner, session }));
  drawSessions();
  await openSession(session);
});

addEventListener("unhandledrejection", (event) => {
  const error = event.reason;
  const keyless = error.status === 401;
  event.preventDefault();
  $("sign-in").hidden = !keyless;
  $("problem").hidden = keyless && !hasKey();
  $("problem").textContent = error instanceof Refusal ? error.message : `The daemon did not answer: ${error.message}`;
  if (keyless) {
    owner.user = "";
    closeSession();
    $("key").focus();
  }
});
addEventListener("hashchange", route);
addEventListener("submit", (event) => event.preventDefault());
$("session").addEventListener("click", () => ($("problem").hidden = true));
$("sign-in").addEventListener("submit", () => {
  keepKey($("key").value);
  $("key").value = "";
  route();
});
$("account").addEventListener("change", () => (location.hash = address({ account: $("account").value })));
$("user").addEventListener("change", () => (location.hash = address({ ...owner, user: $("user").value })));
$("session-filter").addEventListener("input", oneAtATime(listSessions));
$("more-sessions").addEventListener("click", () => listSessions(true));
route();
