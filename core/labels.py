"""A session's title and metadata: their limits, and what it means for metadata to match a filter."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from turnkeep.core.errors import TooLarge
from turnkeep.core.values import Json, clean, cleaned, decode, encode, own

MAX_TITLE_CHARS = 1000
MAX_METADATA_BYTES = 16 * 1024

_MADE_TITLE_CHARS = 80


def _checked_title(title: str) -> str:
    if len(title) > MAX_TITLE_CHARS:
        raise TooLarge(f"it is over the limit of {MAX_TITLE_CHARS:,} characters")
    return clean(title)


def _checked_metadata(metadata: Json) -> Json:
    copy: Json = own(metadata)
    if len(encode(copy)) > MAX_METADATA_BYTES:
        raise TooLarge(f"it is over the limit of {MAX_METADATA_BYTES // 1024} KiB as JSON")
    return cleaned(copy)


def _parsed(value: Any) -> Any:
    """A URL's query and a command line carry an object as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return decode(value.encode())
    except (ValueError, RecursionError):
        raise ValueError('expected a JSON object, such as {"team": "a"}') from None


Title = Annotated[str, AfterValidator(_checked_title)]
Metadata = Annotated[Json, AfterValidator(_checked_metadata)]
MetadataFilter = Annotated[Metadata, BeforeValidator(_parsed)]


def title_from(text: str) -> str | None:
    """Its first words, on one line."""
    title = ""
    for word in text.lstrip()[: 4 * _MADE_TITLE_CHARS].split():
        if len(title) + len(word) > _MADE_TITLE_CHARS:
            break
        title += f"{word} "
    return title.strip() or None


def opens_with(text: str, title: str) -> bool:
    """Whether `title` is the start of `text`, but for white space and a closing ellipsis."""
    return " ".join(text.split()).startswith(" ".join(title.rstrip(".… ").split()))


def matches(metadata: Json, wanted: Json) -> bool:
    """Whether `metadata` has each key of `wanted`, with an equal value. As in JSON, true is not 1."""
    for name, value in wanted.items():
        if name not in metadata or metadata[name] != value:
            return False
        if isinstance(metadata[name], bool) != isinstance(value, bool):
            return False
    return True
