"""What a failed call to a model means.

A status alone misleads. Providers answer 400 when the credit has run out, 429 when one request is too large ever to
pass, and 500 when the prompt is too long. litellm reports a refused connection as a 500, and changes some statuses. So
this reads the provider's own response, from beneath litellm's exception, and looks its status and words up in `_RULES`.

Those words can hold the key or the prompt. None of them is passed on.
"""

import re
import time
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Literal, NamedTuple

from turnkeep.core.counting import overflow
from turnkeep.core.summary.contract import FailureKind, SummaryFailed

Extra = Literal["schema", "limit"]  # the parts of a request that it can do without

_MAX_WORDS = 8000  # characters
_BAD_REQUEST = (400, 422)
_ANY = range(1000)


class _Rule(NamedTuple):
    statuses: Container[int]
    words: str
    kind: FailureKind
    cause: str
    blames: Extra | None = None


_TOO_LONG = "the model found the prompt too long; check the model window"
_TOO_LARGE = "the request is larger than the provider allows at once"
_NO_CREDIT = "the account is out of credit, or over its usage limit"
_WRONG_KEY = "the model call was refused; check its key"
_WRONG_NAME = "the model was not found; check its name and URL"
_UNEXPLAINED = _Rule(_BAD_REQUEST, "", "rejected", "the model refused the request", "schema")

# The first that matches decides.
_RULES = (
    _Rule((400, 413, 429), r"request too large|request_too_large", "rejected", _TOO_LARGE),
    _Rule((400, 413, 422, 500), overflow.TOO_LONG.pattern, "rejected", _TOO_LONG),
    _Rule((413,), "", "rejected", _TOO_LARGE),
    _Rule((402,), "", "outage", _NO_CREDIT),
    _Rule((429,), r"insufficient_quota", "outage", _NO_CREDIT),
    _Rule((429,), "", "outage", "the provider's rate limit was reached"),
    _Rule(_BAD_REQUEST, r"content[ _](?:management|filter|policy)", "rejected", "the provider's filter refused it"),
    _Rule((400, 403), r"credit balance|billing|quota|(?:usage|spend\w*) limit|budget has", "outage", _NO_CREDIT),
    _Rule((401, 403), "", "outage", _WRONG_KEY),
    _Rule((400, 500), r"api[ _]key", "outage", _WRONG_KEY),
    _Rule((400,), r"location is not supported", "outage", "the provider does not serve this region"),
    _Rule(
        _BAD_REQUEST,
        r"response_format|json_schema|json_object|response_?schema|structured output",
        "rejected",
        "the model takes no response schema",
        "schema",
    ),
    _Rule(
        _BAD_REQUEST, r"max_(?:completion_|output_)?tokens", "outage", "the model refused the reply's limit", "limit"
    ),
    _Rule((404,), "", "outage", _WRONG_NAME),
    _Rule(
        (400,),
        r"provider not provided|(?:invalid|unknown|not a valid|unexpected) model|model identifier is invalid"
        r"|model.{0,80}(?:not found|not exist|decommissioned)",
        "outage",
        _WRONG_NAME,
    ),
    _Rule(
        _BAD_REQUEST,
        r"(?:unsupported|unknown|unrecognized) (?:parameter|value|request argument)",
        "outage",
        "the model refused an argument; check the model options",
    ),
    _UNEXPLAINED,
    _Rule((408, 504), "", "outage", "the model did not answer in time"),
    _Rule(_ANY, "", "outage", "the provider failed"),
)

# Gemini gives its delay in the body, and Azure in both places.
_DELAY_IN_WORDS = re.compile(r"retryDelay\W+(\d+(?:\.\d+)?)s|retry after (\d+) seconds", re.IGNORECASE)


class Diagnosis(NamedTuple):
    """`without` is a part of the request to leave out of one more try. `is_sure`: the provider named that part."""

    failure: SummaryFailed
    without: Extra | None = None
    is_sure: bool = False


def diagnose(error: Exception) -> Diagnosis:
    causes = list(_causes(error))
    names = {kind.__name__ for cause in causes for kind in type(cause).__mro__}  # litellm uses several HTTP clients
    if names & {"TimeoutException", "TimeoutError"}:
        return Diagnosis(SummaryFailed("outage", "the model did not answer in time"))
    if names & {"TransportError", "ConnectionError"}:
        return Diagnosis(SummaryFailed("outage", "nothing answered at the model's address; check its URL"))

    status = getattr(error, "status_code", None)
    words = " ".join(f"{getattr(cause, 'code', '')} {cause}"[:_MAX_WORDS] for cause in causes)
    headers: Mapping[str, str] = {}
    for cause in causes:
        response = getattr(cause, "response", None)
        if response is not None and response.headers:  # one that litellm has made up has none
            status = response.status_code
            headers = response.headers
    if not headers and status != 400:
        what = f"litellm could not make the call, or read its answer ({type(error).__name__})"
        return Diagnosis(SummaryFailed("outage", f"{what}; check the model's name, URL, key and options"))

    rule = next(rule for rule in _RULES if status in rule.statuses and re.search(rule.words, words, re.IGNORECASE))
    failure = SummaryFailed(rule.kind, f"{rule.cause} ({status})" if headers else rule.cause)
    if rule.kind == "outage":
        failure.retry_after = _retry_after(headers, words)
    return Diagnosis(failure, rule.blames, is_sure=rule is not _UNEXPLAINED)


def _causes(error: BaseException) -> Iterator[BaseException]:
    """The error, and each that led to it."""
    seen = set()
    cause: BaseException | None = error
    while cause is not None and id(cause) not in seen:
        seen.add(id(cause))
        yield cause
        cause = cause.__cause__ or cause.__context__


def _retry_after(headers: Mapping[str, str], words: str) -> float:
    """The seconds that the provider asks for, or 0."""
    with suppress(KeyError, ValueError):
        return float(headers["retry-after-ms"]) / 1000
    with suppress(KeyError, ValueError):
        return float(headers["retry-after"])
    with suppress(KeyError, ValueError, OverflowError):
        return parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
    match = _DELAY_IN_WORDS.search(words)
    if match:
        return float(match[1] or match[2])
    return 0
