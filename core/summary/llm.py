"""The summariser that asks a model through litellm."""

from collections.abc import Mapping
from typing import Any

from turnkeep.core.errors import InvalidArgument
from turnkeep.core.messages import tokens
from turnkeep.core.summary.contract import SummaryFailed
from turnkeep.core.summary.guest_litellm import as_guest
from turnkeep.core.summary.model_errors import Extra, diagnose
from turnkeep.core.summary.model_table import model_limits
from turnkeep.core.summary.prompt import Prompter, SummaryRequest
from turnkeep.core.summary.summariser import PromptedSummariser, Reply
from turnkeep.core.values import Json

DEFAULT_WINDOW = 8192
_DEFAULT_REPLY_TOKENS = 4096
_MAX_REPLY_TOKENS = 16_384  # far more than an answer takes, because a model's reasoning counts against it

_OLLAMA = ("ollama/", "ollama_chat/")
_RESERVED_OPTIONS = ("model", "messages", "stream")

# A server that cuts a prompt to its window says so only by its count. Tokenizers differ, but by less than this.
_LEAST_SHARE_READ = 0.6
_MOST_TOKENS_UNREAD = 500


class ModelSummariser(PromptedSummariser):
    """`options` are arguments of `litellm.completion`, and take the place of turnkeep's own."""

    def __init__(
        self,
        model: str,
        *,
        url: str | None = None,
        key: str | None = None,
        window: int | None = None,
        instructions: str | None = None,
        timeout_seconds: float = 120,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        options = dict(options or {})
        for name in _RESERVED_OPTIONS:
            if name in options:
                raise InvalidArgument(f"model options: turnkeep sets {name!r} itself, so leave it out")
        self.name = model
        limits = model_limits(model)
        self.window = window or limits.max_input_tokens or DEFAULT_WINDOW
        self._arguments: Json = {
            "model": model,
            "api_base": url,
            "api_key": key,
            "timeout": timeout_seconds,
            "drop_params": True,
            "num_retries": 0,
            "max_retries": 0,
            "caching": False,
            "no-log": True,
        }
        if model.startswith(_OLLAMA):
            # Ollama cuts prompts to a small window unless it is told another, and sets memory aside for all of that.
            self.window = window or _whole_number(options, "num_ctx") or min(self.window, DEFAULT_WINDOW)
            self._arguments["num_ctx"] = self.window
        self._arguments |= options
        reply_tokens = min(limits.max_output_tokens or _DEFAULT_REPLY_TOKENS, _MAX_REPLY_TOKENS)
        self.prompter = Prompter(self.window, instructions, reply_tokens)

        # A model that is not listed may spend any limit on reasoning, or refuse the very argument.
        self._extras: frozenset[Extra] = frozenset()
        if limits.max_output_tokens and not options.keys() & {"max_tokens", "max_completion_tokens"}:
            self._extras |= {"limit"}
        if "response_format" not in options:
            self._extras |= {"schema"}

    def ask(self, request: SummaryRequest) -> Reply:
        """If the provider may have refused an extra, it asks again at once without that."""
        extras = self._extras
        while True:
            try:
                return self._reply(request.messages, _extra_arguments(request, extras))
            except SummaryFailed:
                raise
            except Exception as error:
                diagnosis = diagnose(error)
            if diagnosis.without not in extras:
                raise diagnosis.failure
            extras -= {diagnosis.without}
            if diagnosis.is_sure:
                self._extras -= {diagnosis.without}

    def chat(self, messages: list[Json], tools: list[Json]) -> Reply:
        """Sends a context as an agent would, for the doctor. Raises only SummaryFailed."""
        try:
            return self._reply(messages, {"tools": tools})
        except SummaryFailed:
            raise
        except Exception as error:
            diagnosis = diagnose(error)
        raise diagnosis.failure

    def _reply(self, messages: list[Json], extra_arguments: Json) -> Reply:
        arguments = {
            "metadata": {"model_group": self.name},  # as a router says it: the caller does the retrying
            "cache": {"no-cache": True, "no-store": True},
            **extra_arguments,
            **self._arguments,
        }
        sent = sum(tokens.count(message["content"]) for message in messages if isinstance(message.get("content"), str))
        with as_guest(self.name) as litellm:
            response = litellm.completion(messages=messages, **arguments)
        choice = response.choices[0]
        read = response.usage.prompt_tokens or 0
        if 0 < read < sent * _LEAST_SHARE_READ and sent - read > _MOST_TOKENS_UNREAD:
            cause = f"the model read only {read:,} of about {sent:,} tokens; check the model window"
            raise SummaryFailed("rejected", cause)
        if choice.finish_reason in ("length", "content_filter"):
            raise SummaryFailed("bad_answer", f"the model's answer was cut off ({choice.finish_reason})")
        return Reply(choice.message.content or "", read, response.usage.completion_tokens or 0)


def _extra_arguments(request: SummaryRequest, extras: frozenset[Extra]) -> Json:
    arguments: Json = {}
    if "limit" in extras:
        arguments["max_tokens"] = request.max_tokens
    if "schema" in extras:
        schema = {"name": "summary", "schema": request.schema, "strict": True}
        arguments["response_format"] = {"type": "json_schema", "json_schema": schema}
    return arguments


def _whole_number(options: Json, name: str) -> int | None:
    value = options.get(name)
    if value is not None and type(value) is not int:
        raise InvalidArgument(f"model options: {name} must be a whole number")
    return value
