"""One line of a Claude Code log, and the part of it that a person or the model said."""

import re
from functools import cached_property
from typing import Any

from turnkeep.core.values import Json
from turnkeep.transcripts.entries import object_or_empty, text_or_none

_TAGS = (
    r"system-reminder|command-\w+|local-command-\w+|bash-\w+|ide_\w+|task-notification|teammate-message"
    r"|cross-session-message|user-prompt-submit-hook|session-start-hook"
)
_MARKUP = re.compile(rf"\s*<({_TAGS})(?: [^<>]*)?>(.*?)</\1>", re.DOTALL)
_NOTICE = re.compile(r"\s*(?:\[Request interrupted by user[^\]]*\]\s*\Z|Caveat: The messages below were generated)")
_REMINDER = "<system-reminder>"
_SUMMARY = "This session is being continued from a previous conversation"
_PEOPLE = (None, "human", "channel")  # the other origins are tasks, timers and agents


class Record:
    """A line. Its `role` is empty unless it holds a message."""

    def __init__(self, place: str, fields: Json) -> None:
        self.place = place
        self.fields = fields
        self.uuid = text_or_none(fields.get("uuid"))
        self.message = object_or_empty(fields.get("message"))
        self.role = text_or_none(self.message.get("role")) or ""
        if not self.role and fields.get("type") in ("user", "assistant"):
            self.role = fields["type"]
        self.reply_id = text_or_none(self.message.get("id")) if self.role == "assistant" else None
        self.is_queued = False  # the user typed it while the model worked
        self.blocks = blocks_of(self.message.get("content"))
        self.calls = self._ids("tool_use", "id")
        self.results = self._ids("tool_result", "tool_use_id")

    def _ids(self, kind: str, name: str) -> list[str]:
        return [str(block.get(name)) for block in map(object_or_empty, self.blocks) if block.get("type") == kind]

    @cached_property
    def text(self) -> str:
        return text_of(self.blocks)

    @cached_property
    def is_summary(self) -> bool:
        return self.role == "user" and bool(self.fields.get("isCompactSummary") or self.text.startswith(_SUMMARY))

    @cached_property
    def is_generated(self) -> bool:
        """Whether its fields say that the program wrote it."""
        if self.role == "assistant":
            return self.message.get("model") == "<synthetic>" or bool(self.fields.get("isApiErrorMessage"))
        origin = object_or_empty(self.fields.get("origin")).get("kind")
        return bool(self.fields.get("isMeta")) or self.is_summary or origin not in _PEOPLE

    @cached_property
    def command(self) -> str:
        """The slash command that it is the markup of, as the user typed it."""
        tags = _split_markup(self.text)[0]
        if self.role != "user" or self.is_generated or "command-name" not in tags:
            return ""
        return f"/{tags['command-name'].strip().lstrip('/')} {tags.get('command-args', '').strip()}".strip()

    @cached_property
    def body(self) -> Any:
        """The message without the program's own words, or None if no others are left.

        The lines of one reply share `id`. The other fields are billing, and may be rewritten.
        """
        if not self.message:
            return self.fields.get("message") or {}  # to be refused, with its place
        body = {key: self.message[key] for key in ("role", "content", "id") if key in self.message}
        if self.role != "user" or not self.blocks:
            return None if self.is_generated else body
        if self.command:
            return None
        blocks = [block for block in map(self._as_typed, self.blocks) if block is not None]
        if not blocks:
            return None
        return body | {"content": blocks[0]["text"] if isinstance(body["content"], str) else blocks}

    def _as_typed(self, block: Any) -> Any:
        kind = object_or_empty(block).get("type")
        if self.is_generated and kind != "tool_result":
            return None
        if kind != "text" or not isinstance(block.get("text"), str):
            return block
        words = _split_markup(block["text"])[1]
        if words.rstrip().endswith("</system-reminder>") and f"\n{_REMINDER}" in words:
            words = words.partition(f"\n{_REMINDER}")[0]
        if not words.strip() or _NOTICE.match(words):
            return None
        return block if words == block["text"] else block | {"text": words.strip()}


def blocks_of(content: Any) -> list[Any]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return content if isinstance(content, list) else []


def text_of(blocks: list[Any]) -> str:
    return "\n".join(filter(None, (text_or_none(object_or_empty(block).get("text")) for block in blocks))).strip()


def _split_markup(text: str) -> tuple[dict[str, str], str]:
    """The program's elements that open `text`, by tag, and what follows them."""
    tags = {}
    end = 0
    match = _MARKUP.match(text)
    while match:
        tags[match[1]] = match[2]
        end = match.end()
        match = _MARKUP.match(text, end)
    return tags, text[end:]
