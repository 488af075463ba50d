"""The summariser that asks a model through litellm, without disturbing a host that uses litellm too."""

import logging
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec

from turnkeep.core import forks
from turnkeep.core.summary.contract import SummaryFailed
from turnkeep.core.summary.prompt import Prompter, SummaryRequest
from turnkeep.core.summary.summariser import PromptedSummariser, Reply
from turnkeep.core.values import Json

DEFAULT_WINDOW = 8192
_DEFAULT_REPLY_TOKENS = 4096
_MAX_REPLY_TOKENS = 16_384  # far more than an answer takes, because a model's reasoning counts against it

# Without these, litellm loads .env and fetches its tables from the network.
_LOADING_SETTINGS = {
    "LITELLM_MODE": "PRODUCTION",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
}
_TOKENIZER_MODULE = "litellm.litellm_core_utils.default_encoding"

_TOO_LONG = re.compile(r"context[ _](?:length|size|window)|too (?:long|many tokens)", re.IGNORECASE)
_NO_SCHEMA = re.compile(r"response_format|json_schema|json_object|response_schema|structured output", re.IGNORECASE)
# Some providers answer 400 to these. No shorter prompt would help, and they end when someone sets them right.
_SET_UP = re.compile(
    r"credit balance|billing|quota|api[ _]key|provider not provided|(?:invalid|unknown|not a valid) model"
    r"|model.{0,80}(?:not found|not exist|decommissioned)",
    re.IGNORECASE,
)

_loading = forks.guard()
_running_calls: set[int] = set()  # by thread
_calling = ContextVar("turnkeep_is_calling_litellm", default=False)


class ModelSummariser(PromptedSummariser):
    def __init__(
        self,
        model: str,
        *,
        url: str | None = None,
        key: str | None = None,
        window: int | None = None,
        instructions: str | None = None,
        timeout_seconds: float = 120,
    ) -> None:
        self.name = model
        self._url, self._key, self._timeout_seconds = url, key, timeout_seconds
        self._takes_schema = True
        limits = model_limits(model)
        reply_tokens = min(limits.max_output_tokens or _DEFAULT_REPLY_TOKENS, _MAX_REPLY_TOKENS)
        self.prompter = Prompter(window or limits.max_input_tokens or DEFAULT_WINDOW, instructions, reply_tokens)

    def ask(self, request: SummaryRequest) -> Reply:
        schema = {"type": "json_schema", "json_schema": {"name": "summary", "schema": request.schema, "strict": True}}
        options: Json = {"response_format": schema} if self._takes_schema else {}
        try:
            with _as_guest() as litellm:
                response = litellm.completion(
                    model=self.name,
                    messages=request.messages,
                    max_tokens=request.max_tokens,
                    api_base=self._url,
                    api_key=self._key,
                    timeout=self._timeout_seconds,
                    drop_params=True,
                    num_retries=0,
                    max_retries=0,
                    metadata={"model_group": self.name},  # as a router says it: the caller does the retrying
                    caching=False,
                    cache={"no-cache": True, "no-store": True},
                    **{"no-log": True},
                    **options,
                )
            choice, usage = response.choices[0], response.usage
        except Exception as error:
            raise self._failure(error, sent_schema=bool(options)) from None
        if choice.finish_reason in ("length", "content_filter"):
            raise SummaryFailed("bad_answer", f"the model's answer was cut off ({choice.finish_reason})")
        return Reply(choice.message.content or "", usage.prompt_tokens or 0, usage.completion_tokens or 0)

    def _failure(self, error: Exception, sent_schema: bool) -> SummaryFailed:
        """litellm's own words can hold the key or the prompt, so only the class and the status are passed on."""
        status, words = getattr(error, "status_code", None), str(error)[:2000]
        what = type(error).__name__ + (f" ({status})" if isinstance(status, int) else "")
        if status in (400, 413, 422, 500) and _TOO_LONG.search(words):
            return SummaryFailed("rejected", f"the model found the prompt too long; check the model window: {what}")
        if status in (401, 403, 404) or (status == 400 and _SET_UP.search(words)):
            return SummaryFailed("outage", f"the model call was refused; check its name, URL, key and credit: {what}")
        if status in (400, 422) and sent_schema and _NO_SCHEMA.search(words):
            self._takes_schema = False
            return SummaryFailed("outage", f"the model takes no response schema, so the next try sends none: {what}")
        return SummaryFailed("rejected" if status in (400, 413, 422) else "outage", f"the model call failed: {what}")


@contextmanager
def _as_guest() -> Iterator[Any]:
    """litellm for one call, which logs and prints nothing and leaves the host's settings as they were."""
    mark = _calling.set(True)
    try:
        with _loading:
            litellm = _load()
        retries, had_tokenizer = litellm.num_retries, _TOKENIZER_MODULE in sys.modules
        cache_setting = {"TIKTOKEN_CACHE_DIR": os.environ.get("TIKTOKEN_CACHE_DIR")}
        try:
            with _without_banners(litellm):
                yield litellm
        except Exception:
            if litellm.num_retries is None:  # any failed call clears the host's setting
                litellm.num_retries = retries
            raise
        finally:
            # Loading it sets that variable. Once forgotten, it sets it again for a host that comes to need it.
            if not had_tokenizer and _TOKENIZER_MODULE in sys.modules:
                sys.modules.pop(_TOKENIZER_MODULE, None)
                _restore(cache_setting)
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
    return litellm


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


class ModelLimits(msgspec.Struct, frozen=True):
    max_input_tokens: int | None = None
    max_output_tokens: int | None = None


@cache
def model_limits(model: str) -> ModelLimits:
    """From the table in litellm's wheel, which takes milliseconds to read where the import takes seconds."""
    spec = find_spec("litellm")
    assert spec and spec.origin, "litellm is a dependency"
    data = Path(spec.origin).with_name("model_prices_and_context_window_backup.json").read_bytes()
    table = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
    entry = table.get(model) or table.get(model.partition("/")[2])
    return msgspec.json.decode(entry, type=ModelLimits, strict=False) if entry else ModelLimits()
