"""Using litellm without disturbing a host that uses it too.

litellm's settings are global, and importing it loads `.env`, fetches tables and sets variables. Here each of those is
prevented or undone.
"""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from typing import Any

from turnkeep.core import forks

# Without these, litellm loads .env and fetches its tables from the network.
_LOADING_SETTINGS = {
    "LITELLM_MODE": "PRODUCTION",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
}
_TOKENIZER_CACHE = "TIKTOKEN_CACHE_DIR"  # litellm points it into its own folder when it first counts tokens

_loading = forks.guard()
_running_calls: set[int] = set()  # by thread
_have_answered: set[str] = set()  # models
_inherited: list[object] = []  # a parent's clients, which a child must neither use nor close
_calling = ContextVar("turnkeep_is_calling_litellm", default=False)


@contextmanager
def as_guest(model: str | None = None) -> Iterator[Any]:
    """litellm for one call, which logs and prints nothing and leaves the host's settings as they were.

    `model` is the one that will be called, if any.
    """
    mark = _calling.set(True)
    try:
        tokenizer_cache = os.environ.get(_TOKENIZER_CACHE)
        with _loading:
            litellm = _load()
        retries = litellm.num_retries
        try:
            with _without_banners(litellm), _awaited_at_first(model):
                yield litellm
        except Exception:
            if litellm.num_retries is None:  # any failed call clears the host's setting
                litellm.num_retries = retries
            raise
        finally:
            folder = os.path.dirname(litellm.__file__)
            was_its_own = (tokenizer_cache or "").startswith(folder)
            if not was_its_own and os.environ.get(_TOKENIZER_CACHE, "").startswith(folder):
                _restore({_TOKENIZER_CACHE: tokenizer_cache})
    finally:
        _calling.reset(mark)


@cache
def _load() -> Any:
    logging.getLogger("LiteLLM").addFilter(lambda _: not _calling.get())
    before = {name: os.environ.get(name) for name in _LOADING_SETTINGS}
    os.environ.update(_LOADING_SETTINGS)
    try:
        import litellm

        with suppress(ImportError, AttributeError):  # it would fetch this table at the first call to Anthropic
            import_module("litellm.anthropic_beta_headers_manager").get_unsupported_headers("anthropic")
    finally:
        _restore(before)
    forks.in_child(litellm, _abandon_connections)
    return litellm


def _abandon_connections(litellm: Any) -> None:
    """litellm keeps its HTTP clients. A child that used its parent's could be given the answer to another's call."""
    clients = vars(litellm).get("in_memory_llm_clients_cache")  # it is made on first use
    if clients is not None:
        _inherited.append(clients)
        litellm.in_memory_llm_clients_cache = type(clients)()


@contextmanager
def _awaited_at_first(model: str | None) -> Iterator[None]:
    """Until a model has answered once, litellm builds more of itself, under locks that a fork would copy."""
    if model is None or model in _have_answered:
        yield
        return
    with forks.awaited(_loading):
        yield
    _have_answered.add(model)


def _restore(environment: dict[str, str | None]) -> None:
    for name, value in environment.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextmanager
def _without_banners(litellm: Any) -> Iterator[None]:
    """Stops the advice that litellm prints when a call fails, for as long as any call of turnkeep's is running.

    Its only switch for that is global. The set of running calls serves as the true value, so that a value that the host
    sets meanwhile is told apart, and left alone.
    """
    call = threading.get_ident()
    with _loading:
        _running_calls.add(call)
        if litellm.suppress_debug_info is False:
            litellm.suppress_debug_info = _running_calls
    try:
        yield
    finally:
        with _loading:
            _running_calls.remove(call)
            if not _running_calls and litellm.suppress_debug_info is _running_calls:
                litellm.suppress_debug_info = False
