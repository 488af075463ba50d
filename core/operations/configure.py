"""Making a session, and changing its settings."""

from msgspec.structs import replace

from turnkeep.core import requests
from turnkeep.core.commit.auto_commit import merged, trigger_of
from turnkeep.core.counting.budget import for_commits
from turnkeep.core.errors import session_exists
from turnkeep.core.operations.describe import info
from turnkeep.core.operations.open_session import OpenSession
from turnkeep.core.policies import SessionConfig
from turnkeep.core.results import SessionInfo
from turnkeep.core.store.settings import to_store


def open_session(session: OpenSession, request: requests.Open) -> SessionInfo:
    """A missing session has been made already, with these settings, by the store's `begin`."""
    if not session.is_new:
        if request.create == "must":
            raise session_exists(session.key.id)
        _configure(session, merged(session.state.config, request.config))
    return info(session.state)


def _configure(session: OpenSession, config: SessionConfig) -> None:
    store, state = session.store, session.state
    fields = to_store(config, state.meta.config)
    for name in fields.keys() & {"title", "metadata"}:  # an old handle may still have what was redacted
        fields[name] = session.recogniser().data(fields[name])
    if fields == state.meta.config:
        return
    store.repair()
    if config.auto_commit_policy and config.auto_commit_policy.idle_timeout_seconds:
        store.leave_hint("idle")
    meta = replace(state.meta, config=fields)
    if config.token_budget != state.config.token_budget:  # the host's new word wins over what refusals have taught
        meta = replace(meta, scales=tuple(replace(scale, window=None, ceiling=None) for scale in meta.scales))
    if _keeps_something_else(for_commits(state.config, ()), for_commits(config, ())):
        meta = replace(meta, retention={})
    store.save_meta(state.version, meta)
    state.idle_hinted = False
    session.effects.look_at(session.key)


def _keeps_something_else(before: SessionConfig, after: SessionConfig) -> bool:
    """Whether the next automatic commit will use a new retention, which then replaces that of the last commit."""
    old = trigger_of(before)
    new = trigger_of(after)
    if new is None:
        return False
    return old is None or old.policy.retention() != new.policy.retention()
