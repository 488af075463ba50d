"""Messages and archives, for a person to read."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from turnkeep.cli import common

if TYPE_CHECKING:
    from turnkeep.core.messages.parts import Part
    from turnkeep.core.results import ArchiveInfo, Context
    from turnkeep.core.values import Json

_COLOURS = {"user": "green", "assistant": "blue", "tool": "yellow"}


def print_block(heading: str, text: str, colour: str = "magenta") -> None:
    """The text is indented, so that no line of it can pass for a heading."""
    common.say(common.one_line(heading), fg=colour, bold=True)
    common.say(textwrap.indent(common.printable(text).strip("\n"), "    ") + "\n")


def print_messages(messages: Iterable[Json], format: str) -> None:
    for message in messages:
        role, text = role_and_text(message, format)
        heading = role
        if format == "native":
            marks = ["pinned"] if message.get("pinned") else []
            marks += ["checkpoint"] if message.get("message_kind") == "checkpoint" else []
            heading = "  ".join([role, *marks, message.get("id", "")]).rstrip()
        print_block(heading, text, _COLOURS.get(role, "magenta"))


def role_and_text(message: Json, format: str) -> tuple[str, str]:
    from turnkeep.core.formats import FORMATS

    role, parts = FORMATS[format].parse(message)
    return role, "\n".join(_spelled(parts))


def _spelled(parts: Iterable[Part]) -> Iterator[str]:
    from turnkeep.core.messages.parts import Call, Media, Opaque, Reasoning, Result, Text

    for part in parts:
        match part:
            case Text() | Opaque():
                yield part.text
            case Call():
                yield f"-> {part.name} {part.arguments}"
            case Result():
                yield f"<- {'error: ' if part.is_error else ''}{part.text}"
                yield from _spelled(part.attachments)
            case Media() if part.source != {}:
                yield f"[{' '.join(filter(None, (part.kind, part.name)))}]"
            case Reasoning():
                yield "[reasoning]"


def print_context(context: Context, format: str, token_budget: int) -> None:
    system = context.system
    if system:
        print_messages([{"role": "system", "content": system}], format)
    if format == "native" and context.latest_archive_overview:
        print_block("overview", context.latest_archive_overview)
    print_messages(context.messages, format)
    stats = context.stats
    facts = [
        f"{context.estimated_tokens:,} of {token_budget:,} tokens",
        common.counted(len(context.messages), "message"),
    ]
    counts = {"left out": stats.omitted_messages, "shortened": stats.shortened_messages}
    facts += [f"{count:,} {what}" for what, count in counts.items() if count]
    facts.append(common.counted(stats.total_archives, "archive"))
    if stats.failed_archives:
        facts[-1] += f" ({stats.failed_archives:,} failed, and shown raw)"
    common.say(", ".join(facts), bold=True)


def print_archives(archives: Sequence[ArchiveInfo]) -> None:
    common.print_table(
        ("ARCHIVE", "STATE", "MESSAGES", "TOKENS", "SUMMARISER", "NOTE"),
        ((a.archive_id, a.state, a.message_count, a.tokens, a.summariser, _note(a)) for a in archives),
    )


def _note(archive: ArchiveInfo) -> str:
    marks = {"reset": archive.reset, "working memory off": not archive.working_memory, "degraded": archive.degraded}
    return "; ".join(filter(None, [*(mark for mark, holds in marks.items() if holds), archive.error]))
