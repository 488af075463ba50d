"""The tools with which an agent gets back what its context has left out."""

from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Annotated, Any, ClassVar, Protocol, cast

from msgspec.structs import replace
from pydantic import Field

from turnkeep.core import results
from turnkeep.core.errors import Damaged, InvalidArgument, NotFound
from turnkeep.core.formats import FormatName, format_named
from turnkeep.core.formats.base import Piece, arguments_object, expect, placeholder, result_text
from turnkeep.core.messages import tokens
from turnkeep.core.messages.parts import Call, Media, Opaque, Result, Text, attachments_of
from turnkeep.core.policies import DEFAULT_TOKEN_BUDGET, Count, Request
from turnkeep.core.summary.masking import mask
from turnkeep.core.values import Json, clean, own

# An answer takes this share of the budget: well under the quarter at which it would be stored aside.
_SHARE = 6
_LEAST_TOKENS = 100
_MOST_TOKENS = 4000
_MOST_CHARS = 16_000
_MESSAGES = 20
_MATCHES = 50

Words = Annotated[str, Field(min_length=1, max_length=10_000)]


class Readable(Protocol):
    """The part of a `Session` that these tools read from."""

    @property
    def token_budget(self) -> int | None: ...
    def info(self) -> results.SessionInfo: ...
    def search(self, q: str, limit: int) -> list[results.Hit]: ...
    def read_tool_result(self, tool_result_id: str, offset: int, limit: int) -> results.ToolResultPage: ...
    def search_tool_result(
        self, tool_result_id: str, q: str, limit: int, context_chars: int
    ) -> list[results.Match]: ...
    def page(
        self,
        last: int | None = ...,
        *,
        after: str | None = ...,
        through: str | None = ...,
        limit: int = ...,
        format: FormatName | None = ...,
        reasoning: bool = ...,
    ) -> results.Page: ...


class _Tool(Request):
    """The fields are the arguments, and the docstring is what the model reads."""

    name: ClassVar[str]

    @abstractmethod
    def answer(self, session: Readable, room: int) -> str: ...

    def media(self, session: Readable) -> Media | None:
        """What the model has asked to see, if that is not text."""
        return None


class _ReadToolResult(_Tool):
    """Read a page of a stored tool output (tr_…), from a character offset."""

    name = "read_tool_result"
    tool_result_id: str
    offset: Count = 0

    def answer(self, session: Readable, room: int) -> str:
        page = session.read_tool_result(self.tool_result_id, self.offset, _MOST_CHARS)
        if not page.content:
            return f"[The output ends at offset {page.total_chars}.]"

        def write(chars: int) -> str:
            end = self.offset + chars
            onward = f"For more, call again with offset={end}." if end < page.total_chars else "That is the end."
            return f"{page.content[:chars]}\n[Characters {self.offset} to {end} of {page.total_chars}. {onward}]"

        return _longest(write, len(page.content), room)


class _SearchToolResult(_Tool):
    """Find exact text in a stored tool output (tr_…)."""

    name = "search_tool_result"
    tool_result_id: str
    q: Words
    skip: Annotated[int, Field(ge=0, le=900)] = 0

    def answer(self, session: Readable, room: int) -> str:
        matches = session.search_tool_result(self.tool_result_id, self.q, self.skip + _MATCHES, min(200, room // 4))
        lines = [f"[offset {match.offset}] {match.snippet}" for match in matches[self.skip :]]
        return _listing(lines, self.skip, "read_tool_result reads on from an offset.", room)


class _SearchHistory(_Tool):
    """Search this whole conversation by keywords, including what is no longer shown."""

    name = "search_history"
    q: Words
    skip: Annotated[int, Field(ge=0, le=900)] = 0

    def answer(self, session: Readable, room: int) -> str:
        lines = []
        for hit in session.search(self.q, self.skip + _MATCHES)[self.skip :]:
            stored = f", stored as {hit.tool_result_id}" if hit.tool_result_id else ""
            lines.append(f"[message {hit.message_id}, {hit.role}, {hit.created_at[:10]}{stored}] {hit.snippet}")
        return _listing(lines, self.skip, "read_history gives a whole message.", room)


class _ReadHistory(_Tool):
    """Read earlier messages in full: one by message_id, those before or after an id, or else the first ones.

    With message_id, attachment=1 shows its first image or file.
    """

    name = "read_history"
    message_id: str = ""
    before: str = ""
    after: str = ""
    offset: Count = 0
    attachment: Count = 0

    def media(self, session: Readable) -> Media | None:
        if not self.attachment:
            return None
        if not self.message_id:
            raise InvalidArgument("attachment needs message_id")
        attachments = _attachments(session, self.message_id)
        if self.attachment > len(attachments):
            raise InvalidArgument(f"that message has {len(attachments)} attachments")
        return replace(attachments[self.attachment - 1], source=None)

    def answer(self, session: Readable, room: int) -> str:
        given = [id for id in (self.message_id, self.before, self.after) if id]
        if len(given) > 1:
            raise InvalidArgument("pass only one of message_id, before and after")
        if self.message_id:
            found = _through(session, self.message_id, 1)
            if not found:
                raise Damaged(f"message {self.message_id!r:.100} can no longer be read")
            return _one_message(found[0], self.offset, room)
        if self.before:
            earlier = _through(session, self.before, _MESSAGES + 1)[:-1]
            messages = list(reversed(earlier))  # nearest first, so that the farthest are the ones left out
            more = bool(messages) and messages[-1]["seq"] > 1
        else:
            page = session.page(after=self.after or None, limit=_MESSAGES, format="native", reasoning=False)
            messages, more = page.messages, page.has_more
        if not messages:
            return "[There are no such messages.]"
        texts = [f"{_heading(message)}\n{_words(message)[: _MOST_CHARS + 1]}" for message in messages]

        def onward(count: int) -> str:
            way, id = "before" if self.before else "after", messages[count - 1]["id"]
            return f'[For more, call again with {way}="{id}".]' if more or count < len(texts) else "[That is all.]"

        def write(count: int) -> str:
            shown = texts[:count]
            if self.before:
                shown.reverse()
            return "\n\n".join([*shown, onward(count)])

        if _fits(write(1), room):
            return _longest(write, len(texts), room)
        return _one_message(messages[0], 0, room, f"\n{onward(1)}")


_TOOLS = {tool.name: tool for tool in (_ReadToolResult, _SearchToolResult, _ReadHistory, _SearchHistory)}

NAMES = frozenset(_TOOLS)


def schemas(format: str) -> list[Json]:
    """In the shape that the format's provider takes. The native format has OpenAI's."""
    speaker = format_named(format)
    return [
        speaker.tool_schema(name, " ".join(str(tool.__doc__).split()), own(_parameters(name)))
        for name, tool in _TOOLS.items()
    ]


def run(session: Readable, call: Any, format: str) -> Json | None:
    """`call` is one of `tool_calls`, a content block, an output item or a part, as the format has it."""
    speaker, block = format_named(format), expect(own(call, ("call",)), dict, ("call",))
    _, parts = speaker.parse(speaker.message_with_call(block))
    asked = next((part for part in parts if isinstance(part, Call) and part.name in NAMES), None)
    if asked is None:
        return None
    result = replace(result_of(session, asked.name, arguments_object(asked.arguments)), id=asked.id)
    if result.attachments:  # as blocks of this format, which is how even a chat message can hold them
        [shown] = speaker.convert([Piece("user", result.attachments)])
        result = replace(result, attachments=tuple(attachments_of(speaker.parse(shown)[1])) or result.attachments)
    return speaker.convert([Piece("tool", (result,))])[0]


def answer(session: Readable, name: str, arguments: Json) -> str:
    """The text alone, for a framework that makes the message itself."""
    return result_text(result_of(session, name, arguments))


def result_of(session: Readable, name: str, arguments: Json) -> Result:
    """The text, and any attachment that was asked for. It has no call's id.

    What the model got wrong is told to the model. What is wrong with the store is raised to the host.
    """
    budget = session.token_budget or session.info().effective_token_budget or DEFAULT_TOKEN_BUDGET
    room = max(_LEAST_TOKENS, min(budget // _SHARE, _MOST_TOKENS))
    try:
        tool = _TOOLS[name].of({key: value for key, value in arguments.items() if value is not None})
        media = tool.media(session)
        if media:
            return Result("", "[The attachment that you asked for.]", name=name, attachments=(media,))
        return Result("", clean(tool.answer(session, room)), name=name)
    except InvalidArgument as error:
        problem, advice = error.message, f"{name} takes a JSON object with {', '.join(_TOOLS[name].model_fields)}."
    except (NotFound, Damaged) as error:
        problem, advice = error.message, "Copy the id exactly, or find it with search_history."
    text = _longest(lambda chars: f"Error: {problem[:chars]}. {advice}", len(problem), room)
    return Result("", clean(text), name=name, is_error=True)


@cache
def _parameters(name: str) -> Json:
    """Types alone: schemas are sent with every request."""
    schema = _TOOLS[name].model_json_schema()
    properties = {field: {"type": about["type"]} for field, about in schema["properties"].items()}
    return {"type": "object", "properties": properties, "required": schema.get("required", [])}


def _fits(text: str, room: int) -> bool:
    return len(text) <= _MOST_CHARS and not tokens.exceeds(text, room)


def _longest(write: Callable[[int], str], most: int, room: int) -> str:
    """The text for the greatest amount, from 1 to `most`, that fits."""
    whole = write(most)
    if _fits(whole, room):
        return whole
    # The amounts that fit come before those that do not, so a binary search finds how many there are.
    greatest = bisect_right(range(1, most), False, key=lambda amount: not _fits(write(amount), room))
    return write(max(1, greatest))


def _listing(lines: Sequence[str], skip: int, advice: str, room: int) -> str:
    if not lines:
        return "[No more matches.]" if skip else "[No matches. Try fewer or other words.]"

    def write(count: int, chars: int | None = None) -> str:
        more = f" For more, call again with skip={skip + count}." if count < len(lines) or count == _MATCHES else ""
        return "\n".join([*(line[:chars] for line in lines[:count]), f"[{advice}{more}]"])

    if _fits(write(1), room):
        return _longest(write, len(lines), room)
    return _longest(lambda chars: write(1, chars), len(lines[0]), room)


def _through(session: Readable, message_id: str, count: int) -> list[Json]:
    """This message, after as many before it as make `count`."""
    return session.page(count, through=message_id, format="native", reasoning=False).messages


def _attachments(session: Readable, message_id: str) -> list[Media]:
    """They are read in the format that the message was appended in, since another may not carry them all."""
    page = session.page(1, through=message_id, format="native", reasoning=False)
    if not page.formats:
        raise Damaged(f"message {message_id!r:.100} can no longer be read")
    format = cast(FormatName, page.formats[0])
    bodies = session.page(1, through=message_id, format=format, reasoning=False).messages
    return [media for body in bodies for media in attachments_of(format_named(format).parse(body)[1])]


def _one_message(message: Json, offset: int, room: int, advice: str = "") -> str:
    words, id = _words(message), message["id"]

    def write(chars: int) -> str:
        end = offset + chars
        onward = f'\n[For the rest, call again with message_id="{id}", offset={end}.]' if end < len(words) else ""
        return f"{_heading(message)}\n{words[offset:end]}{onward}{advice}"

    return _longest(write, max(0, min(len(words) - offset, _MOST_CHARS)), room)


def _heading(message: Json) -> str:
    role = "tool" if message.get("message_kind") == "tool_transport" else message["role"]
    return f"[message {message['id']}, {role}, {message['created_at'][:16]}]"


def _words(message: Json) -> str:
    def lines() -> Iterator[str]:
        for part in format_named("native").parse({"role": message["role"], "parts": message["parts"]})[1]:
            match part:
                case Call():
                    yield f"(calls {part.name} with {part.arguments})"
                case Result():
                    yield result_text(part)
                case Text() | Media() | Opaque():
                    yield placeholder(part)

    return mask("\n".join(lines()))
