"""The summariser that asks a model, through litellm."""

import os
import sys
import threading
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec

from turnkeep.core.summary.contract import FailureKind, SummaryFailed
from turnkeep.core.summary.prompt import Prompter, SummaryRequest
from turnkeep.core.summary.summariser import PromptedSummariser, Reply

DEFAULT_WINDOW = 8192

# Without these, importing litellm loads .env and fetches a price list.
_IMPORT_SETTINGS = {"LITELLM_MODE": "PRODUCTION", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
_importing = threading.Lock()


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
        known_window, known_reply = _limits(model)
        self.prompter = Prompter(
            window or known_window or DEFAULT_WINDOW, instructions, min(known_reply or 4096, 16_384)
        )

    def ask(self, request: SummaryRequest) -> Reply:
        try:
            response = _litellm().completion(
                model=self.name,
                messages=request.messages,
                response_format={
                    "type": "json_schema",
                    "json_schema": {"name": "summary", "schema": request.schema, "strict": True},
                },
                max_tokens=request.max_tokens,
                api_base=self._url,
                api_key=self._key,
                timeout=self._timeout_seconds,
                num_retries=0,
                max_retries=0,
                drop_params=True,
                **{"no-log": True},
            )
            choice, usage = response.choices[0], response.usage
        except Exception as error:
            raise _failure(error) from None
        if choice.finish_reason in ("length", "content_filter"):
            raise SummaryFailed("bad_answer", f"the model's answer was cut off ({choice.finish_reason})")
        return Reply(choice.message.content or "", usage.prompt_tokens or 0, usage.completion_tokens or 0)


def _failure(error: Exception) -> SummaryFailed:
    """litellm's own words can hold the key or the prompt, so only the class and the status are kept."""
    status = getattr(error, "status_code", None)
    kind: FailureKind = "rejected" if status in (400, 413, 422) else "outage"
    return SummaryFailed(kind, f"the model call failed: {type(error).__name__}" + (f" ({status})" if status else ""))


def _litellm() -> Any:
    with _importing:
        before = {name: os.environ.get(name) for name in _IMPORT_SETTINGS}
        if "litellm" not in sys.modules:
            os.environ.update(_IMPORT_SETTINGS)
        try:
            import litellm
        finally:
            for name, value in before.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value
    return litellm


@cache
def _limits(model: str) -> tuple[int | None, int | None]:
    """The model's window and longest reply, from the table in litellm's wheel, which is far quicker than importing it."""
    spec = find_spec("litellm")
    assert spec and spec.origin, "litellm is a dependency"
    data = Path(spec.origin).with_name("model_prices_and_context_window_backup.json").read_bytes()
    table = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
    for name in (model, model.partition("/")[2]):
        if name in table:
            entry = msgspec.json.decode(table[name])
            return entry.get("max_input_tokens"), entry.get("max_output_tokens")
    return None, None
