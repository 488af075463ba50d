// Signing in and out, and keeping the page in step with the address and with the daemon.

import { drawOwners, listSessions, ownerFor } from "./chooser.js";
import { ask, dropKey, hasKey, inWords, keepKey, oneAtATime } from "./daemon.js";
import { $, say } from "./dom.js";
import { go, leaveFor, onMove, place } from "./place.js";
import { closeSession, showSession } from "./session.js";

const POLL_MS = 1000;

let caller = null;

async function follow() {
  caller ??= await ask("/inspector/api/caller", {}, { owner: {} });
  $("sign-in").hidden = true;
  $("sign-out").hidden = !hasKey();
  const owner = ownerFor(caller);
  if ((place.account ?? owner.account) !== owner.account || (place.user ?? owner.user) !== owner.user) {
    return leaveFor(owner, "replace"); // the address names somebody whom this key cannot see
  }
  if (!place.account || !place.user) return go(owner, "replace");
  const newest = await listSessions(async () => {
    caller = await ask("/inspector/api/caller", {}, { owner: {} });
    drawOwners(caller);
  });
  $("nothing").hidden = Boolean(place.session || newest);
  if (place.session) return showSession();
  closeSession();
  if (newest) go({ session: newest }, "replace");
}

const update = oneAtATime(async () => {
  const asked = place;
  try {
    await follow();
    say($("problem"), "");
  } catch (error) {
    if (asked === place) fail(error);
  }
});

// Nothing stays on the page that may no longer be so. The next poll that succeeds brings it back.
function fail(error) {
  const needsKey = error.status === 401;
  closeSession();
  say($("problem"), needsKey && !hasKey() ? "" : inWords(error));
  if (!needsKey) return;
  if (caller) return signOut();
  dropKey();
  $("sign-in").hidden = false;
  $("key").focus();
}

// A new page, so that nothing of this user is left in it.
function signOut() {
  dropKey();
  history.replaceState(null, "", location.pathname);
  location.reload();
}

addEventListener("submit", (event) => event.preventDefault());
addEventListener("resize", update);
$("sign-out").addEventListener("click", signOut);
$("sign-in").addEventListener("submit", () => {
  keepKey($("key").value);
  $("key").value = "";
  update();
});
onMove(update);
setInterval(() => !document.hidden && $("sign-in").hidden && update(), POLL_MS);
update();
