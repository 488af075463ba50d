// What is wrong with a session: archives that failed or were degraded, what cannot be read, and what a retry did.

import { inWords, look } from "./daemon.js";
import { open } from "./detail.js";
import { $, button, counted, html, reconcile, say, seqs } from "./dom.js";
import { go, place } from "./place.js";

let retried = null; // the last retry: its session, and the archives that it queued or else why it was refused
let count = 0;

// It rises with each retry, so that no read from before one is taken for its outcome.
export const retries = () => count;

export function retryButton(archive) {
  if (archive.state === "failed") return button("Retry now", () => retry(null));
  const title = "Calls the summariser again, for this archive and each after it";
  return archive.degraded && button("Retry from here", () => retry(archive.archive_id), { title });
}

async function retry(from) {
  const { session } = place;
  try {
    retried = { session, ids: await look("retry", { from_archive: from }, { body: {} }) };
  } catch (error) {
    retried = { session, refusal: inWords(error) };
  }
  count += 1;
  go({}, "later");
}

export function fault({ archive_id: id, state, attempts, error }) {
  if (state === "failed") return `${id} has failed ${counted(attempts, "time")}: ${error}`;
  return `${id} is degraded, so its overview was made without the model's help: ${error ?? "no cause was stored"}`;
}

function outcome({ ids, refusal }, unwell) {
  if (refusal) return `The retry was not made. ${refusal}`;
  if (!ids.length) return "The retry found no archive that had failed.";
  const queued = `The retry queued ${ids[0]}${ids.length > 1 ? ` and ${counted(ids.length - 1, "later archive")}` : ""}.`;
  const archive = unwell.find((one) => ids.includes(one.archive_id));
  if (!archive) return `${queued} The summary is now complete.`;
  if (archive.state === "failed") return `${queued} ${archive.archive_id} failed again.`;
  if (archive.degraded) return `${queued} ${archive.archive_id} is degraded again.`;
  return `${queued} Waiting for the summariser…`;
}

export function drawTroubles({ unwell, stretch }) {
  const groups = [unwell.filter((one) => one.state === "failed"), unwell.filter((one) => one.degraded)];
  const banners = groups.filter((group) => group.length).map(([archive, ...others]) => ({
    archive,
    text: fault(archive) + (others.length ? ` (and ${counted(others.length, "other archive")})` : ""),
  }));
  const gaps = stretch.info.gaps.map((gap) => ({
    text: `${gap.where}: ${gap.cause}${gap.first_seq ? ` (${seqs(gap.first_seq, gap.last_seq)})` : ""}`,
  }));
  reconcile($("troubles"), [...banners, ...gaps], ({ archive, text }) =>
    html("div", { class: archive?.degraded ? "banner pending" : "banner" },
      html("p", {}, text),
      archive && html("span", { class: "buttons" },
        button("Open", () => open(`archive:${archive.archive_id}`, { at: archive.first_seq })),
        retryButton(archive))));
  say($("retried"), retried?.session === place.session && outcome(retried, unwell));
}
