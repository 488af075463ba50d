"""A limit on the bytes that each user may have in the store.

Measuring a user costs as much as they have sessions, so it is done seldom. In between, what this runtime has let them
store is added to the last measure. Other processes' writes, and summaries, are seen at the next one. A user is measured
again before they are refused, so what they delete counts at once.
"""

import threading
from dataclasses import dataclass
from typing import Any

from turnkeep.core import forks, requests
from turnkeep.core.errors import InvalidArgument, NotFound, SessionNotFound, TooLarge
from turnkeep.core.keys import SessionKey, UserKey
from turnkeep.core.operations.stored_messages import FindMessage
from turnkeep.core.store.interface import AskSession, Store
from turnkeep.core.values import encode

_MEASURE_EVERY_SECONDS = 60
_LEAST_SECONDS_BETWEEN_REFUSALS = 1  # or a user who keeps trying would keep the disk busy
_EMPTY_SESSION_BYTES = 300
_MAX_USERS = 10_000  # that are remembered


@dataclass
class _Use:
    bytes: int
    measured_at: float
    is_exact: bool = True  # nothing has been added since it was measured


class Quotas:
    def __init__(self, store: Store, ask: AskSession, limit_bytes: int) -> None:
        self._ask = ask
        self._store = store
        self._limit = limit_bytes
        self._reset()
        forks.in_child(self, Quotas._reset)

    def _reset(self) -> None:
        self._uses: dict[UserKey, _Use] = {}
        self._lock = threading.Lock()

    def check(self, key: SessionKey, request: requests.Ask[Any]) -> None:
        """Raises TooLarge for a request that would store more than its user has room for. Any other passes."""
        owner = key.owner
        if isinstance(request, requests.Append):
            try:
                self._admit(owner, sum(len(encode(draft.body)) for draft in request.drafts))
            except TooLarge:
                if not self._is_repeated(key, request):
                    raise
        elif isinstance(request, requests.Open):
            if request.create != "never" and self._store.listed(key) is None:
                self._admit(owner, _EMPTY_SESSION_BYTES + len(request.config.model_dump_json(exclude_unset=True)))
        elif isinstance(request, requests.Sync):
            unmatched = request.drafts(self._matched(key, request))
            if unmatched:
                self._admit(owner, sum(len(encode(draft.body)) for draft in unmatched))
        elif isinstance(request, requests.Fork):
            self._admit(owner, 0)
            self._uses.pop(owner, None)  # its size is not known, so they are measured again

    def _is_repeated(self, key: SessionKey, append: requests.Append) -> bool:
        """Whether all its messages are stored. To refuse it would tell a host that lost the reply that none is."""
        for draft in append.drafts:
            if draft.id is None:
                return False
            try:
                self._ask(key, FindMessage(draft.id))
            except (NotFound, InvalidArgument):
                return False
        return True

    def _matched(self, key: SessionKey, sync: requests.Sync) -> int:
        """How many messages at the start of its list are stored already."""
        fields = {name: getattr(sync, name) for name in requests.Compare.model_fields}
        try:
            return int(self._ask(key, requests.Compare.model_construct(**fields)).matched)
        except SessionNotFound:
            return 0

    def _admit(self, owner: UserKey, size: int) -> None:
        """Counts about `size` more bytes against the user, or raises TooLarge."""
        use = self._uses.get(owner)
        if use is None or self._should_measure(use, size):
            use = _Use(self._store.stored_bytes(owner), self._store.clock.monotonic())
        with self._lock:
            if len(self._uses) >= _MAX_USERS:
                self._uses.clear()
            self._uses[owner] = use
            if use.bytes + size > self._limit:
                raise TooLarge(
                    f"user {owner.user!r:.200} has {use.bytes:,} bytes stored, and this would pass the quota of "
                    f"{self._limit:,}; delete some sessions"
                )
            use.bytes += size
            use.is_exact = False

    def _should_measure(self, use: _Use, size: int) -> bool:
        age = self._store.clock.monotonic() - use.measured_at
        if use.bytes + size > self._limit:
            return not use.is_exact or age > _LEAST_SECONDS_BETWEEN_REFUSALS
        return age > _MEASURE_EVERY_SECONDS
