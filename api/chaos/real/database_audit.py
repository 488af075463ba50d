"""The audit of a run on a database, which also watches who summarises what.

A summary that is published late usually says nothing wrong, so the stored result cannot show that a lease has failed.
Two triggers in the scratch database therefore note what no process could be trusted to report: each summary that is
written over another, and each lease that passes from one holder to the next without having been given back.
A holder whose COMMIT went unanswered may store the same summary again, so only another one counts.
"""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from turnkeep.chaos.real.audit import Audit
from turnkeep.chaos.real.database import ScratchDatabase
from turnkeep.chaos.real.victims import GC_STORE, STORE
from turnkeep.chaos.real.writers import EDITED_PREFIX
from turnkeep.chaos.report import Broken, Report
from turnkeep.core.values import Json

SCHEMAS = {STORE: "turnkeep", GC_STORE: "collected"}

_WITNESS = """
CREATE SCHEMA witness;
CREATE TABLE witness.seen (what text, session uuid);
CREATE FUNCTION witness.note() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO witness.seen VALUES (TG_NAME, NEW.session);
    RETURN NULL;
END $$;
CREATE TRIGGER published AFTER UPDATE ON turnkeep.archives FOR EACH ROW
    WHEN (OLD.done IS NULL AND NEW.done IS NOT NULL) EXECUTE FUNCTION witness.note();
CREATE TRIGGER written_over AFTER UPDATE ON turnkeep.archives FOR EACH ROW
    WHEN (OLD.overview <> NEW.overview) EXECUTE FUNCTION witness.note();
CREATE TRIGGER taken_over AFTER UPDATE ON turnkeep.leases FOR EACH ROW
    WHEN (OLD.holder <> NEW.holder AND NEW.kind = 'summarising') EXECUTE FUNCTION witness.note();
"""
# What a fault may cause. Any other error means that turnkeep sent a statement which was wrong.
_EXPECTED_ERROR = re.compile(r"deadlock detected|read-only|during recovery|conflict with recovery|autovacuum")
_HEX = re.compile(r"\\\\x([0-9a-f]*)")


class DatabaseAudit(Audit):
    def __init__(self, scratch: Path, report: Report, database: ScratchDatabase) -> None:
        super().__init__(scratch, report)
        self._database = database
        self._session_of: dict[str, str] = {}  # by the first id of a batch
        self._calls: Counter[tuple[str, ...]] = Counter()  # to the model, by the ids that it was given
        for store in SCHEMAS:
            self.opened(store, summarise=False).close()  # which makes the tables
        database.query(_WITNESS)

    def location(self, store: str) -> str:
        return self._database.url(SCHEMAS[store])

    def take(self, entry: Json) -> None:
        super().take(entry)
        if entry["event"] == "try":
            self._session_of[entry["ids"][0]] = entry["session"]
        if entry["event"] == "model_call":
            self._calls[tuple(entry["ids"])] += 1

    def check_summaries(self) -> int:
        """None may ever be written over. Returns how many have been published."""
        seen = self._seen()
        self._report.operations["summary"] = seen["published"]
        self._report.operations["lease_taken_over"] = seen["taken_over"]
        if seen["written_over"]:
            raise Broken("Single", f"a stale summary was published: {seen['written_over']} written over by another")
        return seen["published"]

    def check_summarised_once(self) -> None:
        """Before the first fault. An edit has later archives summarised again, so sessions with edits do not count."""
        self._report.operations["summary_before_faults"] = self.check_summaries()
        if self._report.operations["lease_taken_over"]:
            raise Broken("Single", "nothing has failed, and a runtime took over another's summaries")
        for ids, calls in self._calls.items():
            sessions = {self._session_of[id] for id in ids if id in self._session_of}
            if calls > 1 and any(not name.startswith(EDITED_PREFIX) for name in sessions):
                raise Broken("Single", f"nothing has failed, and the model was given {ids[0]} {calls} times")

    def check_stores(self) -> None:
        for schema in SCHEMAS.values():
            self._database.let_time_pass(schema)
        super().check_stores()
        self.check_summaries()
        for error in re.findall(r"ERROR: +(.*)", self._database.log()):
            if not _EXPECTED_ERROR.search(error):
                raise Broken("Self-healing", f"the database met an error that was not injected: {error}")
        for log in self._scratch.glob("*.log"):
            if b"Traceback" in log.read_bytes():
                raise Broken("Self-healing", f"{log.name} shows an error that was not injected")

    def _seen(self) -> Counter[str]:
        return Counter(dict(self._database.query("SELECT what, count(*) FROM witness.seen GROUP BY what")))

    def _leftovers(self, store: str) -> list[str]:
        found = self._database.query(f"SELECT session FROM {SCHEMAS[store]}.hints WHERE kind = 'work'")
        return [f"the hint of session {session}" for (session,) in found]

    def _stored(self) -> Iterator[tuple[str, bytes]]:
        schema = SCHEMAS[STORE]
        for (table,) in self._database.query(f"SELECT tablename FROM pg_tables WHERE schemaname = '{schema}'"):
            rows = "\n".join(row for (row,) in self._database.query(f"SELECT t::text FROM {schema}.{table} t"))
            yield f"the table {table}", b"\n".join([rows.encode(), *map(bytes.fromhex, _HEX.findall(rows))])
