"""The database of a real run, and the ways in which it fails.

    runtimes ──> proxy ──> [ PgBouncer ──> proxy ──> ] primary <── proxy <── synchronous standby

The proxy before the primary stands for a managed database's one address, which moves at a failover.
"""

import os
import time
from contextlib import ExitStack, closing
from typing import Any

from turnkeep.chaos.real.proxy import Proxy
from turnkeep.chaos.real.servers import Bouncer, Cluster, query
from turnkeep.core.errors import Unavailable

_SETTINGS = {
    # turnkeep has to turn it on for each write that it acknowledges. One that it forgets is lost in the next crash.
    "synchronous_commit": "off",
    "synchronous_standby_names": "standby",
    "wal_keep_size": "256MB",
    "wal_retrieve_retry_interval": "100ms",
    "shared_buffers": "32MB",
}
_POOL_SIZE = 8
_IN_STEP_SECONDS = 60
_ALONE_SECONDS = 0.3  # for which a primary that is about to fail has lost its standby

# The standby has received all that the primary held when it last started, which is what makes it fit to promote.
_IS_IN_STEP = "SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync' AND flush_lsn >= '{position}'"
_LET_TIME_PASS = """
UPDATE {schema}.leases SET until = now() WHERE ctid IN (SELECT ctid FROM {schema}.leases FOR UPDATE SKIP LOCKED);
UPDATE {schema}.hints SET taken_until = now() WHERE ctid IN (SELECT ctid FROM {schema}.hints FOR UPDATE SKIP LOCKED)
"""


class ScratchDatabase:
    """All its servers and proxies end with `cleanup`."""

    def __init__(self, cleanup: ExitStack, *, pooled: bool) -> None:
        self._cleanup = cleanup
        self._password = os.urandom(16).hex()
        self._old_logs = ""
        self.primary = self._new_cluster()
        self.primary.start_empty()
        self._replication = self._new_proxy(self.primary.port)
        self._address = self._new_proxy(self.primary.port)
        self.proxies = [self._address]  # the last is the one that runtimes connect to
        self.bouncer: Bouncer | None = None
        if pooled:
            self.bouncer = cleanup.enter_context(Bouncer(self._password, self._address.port, _POOL_SIZE))
            self.bouncer.start()
            self.proxies.append(self._new_proxy(self.bouncer.port))
        self._add_standby()

    def url(self, schema: str) -> str:
        """The proxies read what passes, so it is not encrypted."""
        options = "hostaddr=127.0.0.1&sslmode=disable&gssencmode=disable"
        return f"{self.primary.url(schema, port=self.proxies[-1].port)}&{options}"

    def query(self, statement: str) -> list[tuple[Any, ...]]:
        """Straight to the primary, past every fault."""
        return query(self.primary.url(), statement)

    def log(self) -> str:
        """Of each cluster that has been the primary."""
        return self._old_logs + self.primary.log.read_text(errors="replace")

    def let_time_pass(self, schema: str) -> None:
        """Ends every lease, as a wait of a minute would end those of the stopped and the dead."""
        self.query(_LET_TIME_PASS.format(schema=schema))

    def crash(self) -> None:
        self.primary.crash()
        self.primary.start()
        self._until_in_step()

    def fail_over(self) -> None:
        """The primary first loses its standby, so it dies with commits that the standby has never seen."""
        self._replication.target = None
        self._replication.cut_all()
        time.sleep(_ALONE_SECONDS)
        self._address.target = None
        self.primary.crash()
        self._old_logs = self.log()
        self.primary.close()
        self.primary = self._standby
        self._address.target = self.primary.port  # while it is still read-only, as can happen
        query(self.primary.admin_url, "SELECT pg_promote()")
        self._replication.target = self.primary.port
        self._add_standby()

    def restart_bouncer(self) -> None:
        assert self.bouncer
        self.bouncer.stop()
        self.bouncer.start()

    def _new_cluster(self) -> Cluster:
        return self._cleanup.enter_context(Cluster(self._password, **_SETTINGS))

    def _new_proxy(self, target: int) -> Proxy:
        return self._cleanup.enter_context(closing(Proxy(target)))

    def _add_standby(self) -> None:
        """Until there is one, the primary acknowledges no write."""
        self._standby = self._new_cluster()
        self._standby.start_as_standby(self._replication.port)
        self._until_in_step()

    def _until_in_step(self) -> None:
        [(position,)] = query(self.primary.admin_url, "SELECT pg_current_wal_flush_lsn()::text")
        deadline = time.monotonic() + _IN_STEP_SECONDS
        while not query(self.primary.admin_url, _IS_IN_STEP.format(position=position)):
            if time.monotonic() > deadline:
                raise Unavailable(f"the run's standby did not catch up: {self._standby.log.read_text()[-500:]}")
            time.sleep(0.05)
