"""The way in: a store, and sessions on it."""

import os
from collections.abc import Callable, Iterable
from inspect import iscoroutinefunction
from typing import Any, Literal, Self

from turnkeep.actors import messages as m
from turnkeep.actors.services import Options
from turnkeep.backend import Backend
from turnkeep.core import policies, requests, results
from turnkeep.core.errors import InvalidArgument
from turnkeep.core.formats import FormatName
from turnkeep.core.keys import SessionKey, UserKey
from turnkeep.core.search.embedding_models import EmbeddingModel, model_named
from turnkeep.core.search.recaller import check_scope
from turnkeep.elsewhere import Elsewhere
from turnkeep.engine import Engine
from turnkeep.session import Session, expect_string, new_session_id
from turnkeep.settings import Settings
from turnkeep.summarisers import summariser_for

DEFAULT = "default"

_UNSET: Any = object()


class Sessions:
    """All that an embedded Runtime and a connection to a daemon have in common."""

    def __init__(self, backend: Backend, *, user: str = DEFAULT, account: str = DEFAULT) -> None:
        self.backend, self.user, self.account = backend, user, account

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.backend.close()

    def session(
        self,
        session_id: str | None = None,
        *,
        user: str | None = None,
        account: str | None = None,
        format: FormatName = "openai",
        title: str | None = None,
        metadata: dict[str, Any] | None = None,
        token_budget: int | None = None,
        model: str | None = None,
        auto_commit_policy: policies.AutoCommitPolicy | dict[str, Any] | None = _UNSET,
        memory_policy: policies.MemoryPolicy | dict[str, Any] | None = None,
        tool_output_limit_chars: int | None = None,
        turn_output_limit_chars: int | None = None,
        recall: Literal["session", "user"] | None = _UNSET,
        create: bool = True,
    ) -> Session:
        """A handle on a session, which is created on first use. The settings given are then saved with it.

        `token_budget` is the default for reads, and sets an auto commit policy and the size of a large tool output.
        `auto_commit_policy` replaces that policy, and None turns it off. `model` is the one that contexts are for: it
        gives the margin for its tokenizer, and the budget if there is no `token_budget`. `recall` says what contexts
        bring old messages back from: by default the session, if it has a budget.
        """
        given = {
            "title": title,
            "metadata": metadata,
            "token_budget": token_budget,
            "model": model,
            "memory_policy": memory_policy,
            "tool_output_limit_chars": tool_output_limit_chars,
            "turn_output_limit_chars": turn_output_limit_chars,
        }
        config: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        if auto_commit_policy is not _UNSET:
            config["auto_commit_policy"] = auto_commit_policy
        key = SessionKey(*self._owner(account, user), new_session_id() if session_id is None else session_id)
        if recall is not _UNSET:
            config["recall"] = recall
        settings = policies.SessionConfig.of(config)
        check_scope(key, settings)
        return Session(self.backend, key, format, settings, create)

    def sessions(
        self,
        *,
        user: str | None = None,
        account: str | None = None,
        order: Literal["id", "recent"] = "id",
        metadata: dict[str, Any] | None = None,
        after: str | None = None,
        limit: int | None = None,
    ) -> list[results.SessionEntry]:
        """One user's sessions, or those that have this `metadata`. For the next page, pass the last id as `after`."""
        request = requests.ListSessions.of({"after": after, "limit": limit, "order": order, "metadata": metadata})
        return self.backend.ask_user(self._owner(account, user), request)

    def task(self, task_id: str, *, user: str | None = None, account: str | None = None) -> results.Task:
        return self.backend.ask_user(
            self._owner(account, user), requests.ReadTask(task_id=expect_string("task_id", task_id))
        )

    def tasks(self, /, *, user: str | None = None, account: str | None = None, **filter: Any) -> list[results.Task]:
        """Newest first. Filter by `status`, `resource_id` (a session id) and `limit`."""
        return self.backend.ask_user(self._owner(account, user), requests.ListTasks.of(filter))

    def search(
        self,
        q: str,
        limit: int = 10,
        *,
        user: str | None = None,
        account: str | None = None,
        kinds: requests.SearchKinds = requests.DEFAULT_SEARCH_KINDS,
    ) -> list[results.Hit]:
        """The messages and memories, from all of one user's sessions, that best match the words of `q`."""
        request = requests.Search.of({"q": q, "limit": limit, "kinds": kinds})
        return self.backend.ask_user(self._owner(account, user), request)

    def redact(self, text: str, *, user: str | None = None, account: str | None = None) -> results.Redacted:
        """Replaces `text` by a mask in all of one user's sessions, for good. If it fails, repeat it."""
        return self.backend.ask_user(self._owner(account, user), requests.RedactForUser.of({"text": text}))

    def erase_user(self, user: str, *, account: str | None = None) -> results.Erased:
        """Removes every byte that belongs to `user`, and says how many sessions and messages that was."""
        if user is None:
            raise InvalidArgument("user: name the user to erase")
        return self.backend.ask_user(self._owner(account, user), requests.EraseUser())

    def _owner(self, account: str | None, user: str | None) -> UserKey:
        return UserKey(self.account if account is None else account, self.user if user is None else user).checked()


class Runtime(Sessions):
    """A store in a folder, run in this process. Any number of processes on one machine may open the same one.

    An argument left out comes from `TURNKEEP_<NAME>`. Without a `model` or a `summariser`, the built-in one is used.
    `options` are the fields of `Options`.
    """

    def __init__(
        self,
        data: str | os.PathLike[str] | None = None,
        *,
        model: str | None = None,
        model_url: str | None = None,
        model_key: str | None = None,
        model_window: int | None = None,
        model_timeout_seconds: float | None = None,
        model_options: dict[str, Any] | None = None,
        fallback_model: str | None = None,
        fallback_model_window: int | None = None,
        fallback_model_options: dict[str, Any] | None = None,
        embedding_model: str | None = None,
        instructions: str | None = None,
        extraction_token_budget: int | None = None,
        summariser: Callable[[Any], Any] | None = None,
        on_committed: Callable[[m.SessionEvent], object] | None = None,
        on_summarised: Callable[[m.SessionEvent], object] | None = None,
        **options: Any,
    ) -> None:
        given = locals()
        self.settings = settings = Settings.of(**{name: given[name] for name in Settings.model_fields})
        callbacks = {"committed": on_committed, "summarised": on_summarised}
        if summariser is not None:
            _expect_blocking("summariser", summariser)
        listeners = [_only(kind, callback) for kind, callback in callbacks.items() if callback is not None]
        self.engine = engine_for(settings, Options.of(options), summariser, listeners)
        super().__init__(self.engine)

    def close(self, wait_seconds: float = 0) -> None:
        """First waits up to `wait_seconds` for the summaries that are due, which a process about to exit should do.

        A call that is still in flight is published if the process lives long enough, but does not keep it alive.
        """
        if type(wait_seconds) not in (int, float) or not wait_seconds >= 0:
            raise InvalidArgument(f"wait_seconds: expected a number of seconds, got {wait_seconds!r:.60}")
        try:
            if wait_seconds:
                self.engine.wait_for_summaries(wait_seconds)
        finally:
            super().close()


def engine_for(
    settings: Settings,
    options: Options,
    summariser: Callable[[Any], Any] | None = None,
    listeners: Iterable[Callable[[m.SessionEvent], object]] = (),
    elsewhere: Elsewhere | None = None,
) -> Engine:
    return Engine(
        settings.location,
        summariser_for(settings, summariser),
        options.model_copy(update={"extraction_token_budget": settings.extraction_token_budget}),
        listeners=listeners,
        embedding_model=_embedding_model(settings),
        elsewhere=elsewhere,
    )


def _only(kind: str, callback: Callable[[m.SessionEvent], object]) -> Callable[[m.SessionEvent], object]:
    """A listener that passes on the events of one kind."""
    _expect_blocking(f"on_{kind}", callback)

    def listener(event: m.SessionEvent) -> None:
        if event.kind == kind:
            callback(event)

    return listener


def _expect_blocking(name: str, function: Callable[[Any], Any]) -> None:
    if not callable(function) or iscoroutinefunction(function):
        raise InvalidArgument(f"{name}: it runs on a thread of its own, so give a function that is not async")


def _embedding_model(settings: Settings) -> EmbeddingModel | None:
    """The summariser's URL and key serve it too, unless the two names begin with different providers."""
    name = settings.embedding_model
    if not name:
        return None
    if settings.model and settings.model.split("/")[0] != name.split("/")[0]:
        return model_named(name, None, None)
    return model_named(name, settings.model_url, settings.model_key.get_secret_value() if settings.model_key else None)
