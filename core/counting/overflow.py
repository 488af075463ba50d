"""Recognises a provider's refusal of a request that is too long, and reads the figures in it."""

import re
from typing import Any, NamedTuple

_MOST_CHARS = 20_000  # of an error that are read
_MOST_CAUSES = 5

TOO_LONG = re.compile(
    r"context[_ ](length|window|size|limit)[_ ](is |has been |was )?exceeded|ContextWindowExceeded|ContextOverflow"
    r"|maximum (context|prompt|model) length|(prompt|input) (is )?too long|too many (input|total text) (tokens|bytes)"
    r"|exceeds? (the |this )?(model's )?(available |maximum |max )?context[_ ](window|size|limit|length)"
    r"|input token count.{0,40}exceeds|tokens exceeds? the (configured )?limit|token count of \d+ exceeds"
    r"|request[_ ](entity )?too[_ ]large|exceeded model token limit|reduce the length of the messages"
    r"|longer than the model's context length|`inputs` tokens \+ `max_new_tokens`|context length of only"
    r"|range of input length should be|too many tokens: |prompt exceeds max length|maximum allowed input length"
    r"|configured context size is|greater than the context length|context window exceeds limit"
    r"|'(messages|input)': array too long",
    re.IGNORECASE,
)


def _patterns(*patterns: str) -> list[re.Pattern[str]]:
    """Each `#` stands for the figure."""
    return [re.compile(pattern.replace("#", r"(?<![\d,])(\d[\d,]{0,14})"), re.IGNORECASE) for pattern in patterns]


# For each figure, the first pattern that matches counts.
_INPUT = _patterns(
    r"# (?:tokens )?(?:in the messages|in your prompt|from the input messages|input tokens|`inputs` tokens)",
    r"(?:too long:|resulted in|contains(?: at least)?|token count of|input token count \(|the input \(|given:) ?#",
    r"context limit: #",
    r"n_prompt_tokens\W{1,5}#",
    r"(?:request|prompt) \((?:length )?#",
    r"(?:input length \(?|prompt has )#(?:\)? exceeds| tokens)",
)
_TOTAL = _patterns(r"requested:? (?:about |a total of )?#(?![\d,]* output)")
_REPLY = _patterns(
    r"# (?:tokens )?(?:in the completion|for the completion|in the output|output tokens|`max_new_tokens`)",
    r"is too large: #",
    r"context limit: \d+ \+ #",
)
_WINDOW = _patterns(
    r"# maximum",
    r"(?:context|prompt|model) (?:length|size|window) (?:is only|of only|is|of|\() ?#",
    r"context limit: \d+ \+ \d+ > #",
    r"(?:tokens allowed \(?|limit of |token limit: |must be <= |\(TPM\): Limit |should be \[1, )#",
    r"allowed input length of #",
    r"n_ctx\W{1,5}#",
)


class Overflow(NamedTuple):
    """What a refusal said, in the provider's tokens. A figure is None if it did not say."""

    input_tokens: int | None = None  # of the request that was refused
    window: int | None = None
    reply_tokens: int | None = None  # that the request asked for, where those count against the window


def overflow_of(error: Any, status: int | None = None) -> Overflow | None:
    """None unless `error` says that a request was too long.

    `error` is an exception from any SDK or framework, or the body of an HTTP reply with its `status`.
    """
    if isinstance(error, Overflow):
        return error
    text = _text_of(error)
    status = status or getattr(error, "status_code", None)
    if status in (401, 403, 404):
        return None
    if status == 429:  # waiting cures a rate limit, unless one request alone is over it
        if "request too large" not in text.lower():
            return None
    elif status != 413 and not TOO_LONG.search(text):
        return None
    reply_tokens = _figure(_REPLY, text)
    input_tokens = _figure(_INPUT, text)
    total = _figure(_TOTAL, text)
    if input_tokens is None and total and total > (reply_tokens or 0):
        input_tokens = total - (reply_tokens or 0)
    return Overflow(input_tokens, _figure(_WINDOW, text), reply_tokens)


def _text_of(error: Any) -> str:
    if isinstance(error, bytes | bytearray):
        text = error[:_MOST_CHARS].decode(errors="replace")
    elif isinstance(error, BaseException):
        text = ""
        for _ in range(_MOST_CAUSES):
            text += f"{type(error).__name__} {error} {getattr(error, 'body', '')}\n"[:_MOST_CHARS]
            error = error.__cause__
            if error is None:
                break
    else:
        text = str(error)[:_MOST_CHARS]
    return text.replace("\\u003e", ">").replace("\\u003c", "<").replace("\\'", "'")


def _figure(patterns: list[re.Pattern[str]], text: str) -> int | None:
    for pattern in patterns:
        found = pattern.search(text)
        if found:
            figure = int(found[1].replace(",", ""))
            return figure if 0 < figure <= 2**40 else None
    return None
