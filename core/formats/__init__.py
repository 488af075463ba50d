"""The formats that hosts speak.

To add one, subclass `base.Format` in a file of its own, then add it to `FormatName` and `FORMATS` here.
"""

from typing import Literal

from turnkeep.core.errors import InvalidArgument
from turnkeep.core.formats.anthropic import Anthropic
from turnkeep.core.formats.base import Format
from turnkeep.core.formats.native import Native
from turnkeep.core.formats.openai import OpenAIChat
from turnkeep.core.formats.responses import Responses

FormatName = Literal["native", "openai", "responses", "anthropic"]

FORMATS: dict[str, Format] = {format.name: format for format in (Native(), OpenAIChat(), Responses(), Anthropic())}


def format_named(name: str) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise InvalidArgument(f"format: expected one of {', '.join(FORMATS)}, got {name!r:.60}")
    return FORMATS[name]
