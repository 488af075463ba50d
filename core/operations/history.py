"""Reading the whole history, archived or not, with stored outputs put back."""

from itertools import chain

from turnkeep.core.commit.tool_outputs import restored
from turnkeep.core.errors import Damaged, NotFound
from turnkeep.core.formats import FORMATS
from turnkeep.core.messages.message import Message
from turnkeep.core.messages.views import copies, unlinked
from turnkeep.core.requests import ReadHistory
from turnkeep.core.results import Page
from turnkeep.core.store.files.session import SessionFiles

# A page ends early once it holds this much stored output.
_PAGE_CHARS = 64 * 2**20


def page(files: SessionFiles, request: ReadHistory) -> Page:
    after, end = 0, files.head if request.through is None else message_named(files, request.through).seq
    if request.after is not None:
        after = message_named(files, request.after).seq
    elif request.last is not None:
        after = max(0, end - request.last)
    messages = messages_after(files, after, max(0, min(request.limit, end - after)), reasoning=request.reasoning)
    while messages and messages[-1].seq > end:  # a gap has let later ones in
        messages.pop()
    if not request.reasoning and FORMATS[request.format].itemised:
        before = (messages_after(files, seq, 1, reasoning=False, whole=False) for seq in range(after - 1, -1, -1))
        messages = list(unlinked(messages, chain.from_iterable(before)))
    return Page(
        messages=copies(messages, request.format, files.key.uri),
        message_ids=[message.id for message in messages],
        has_more=bool(messages) and messages[-1].seq < end,
        formats=sorted({message.format for message in messages}),
        gaps=files.gaps,
    )


def message_named(files: SessionFiles, id: str) -> Message:
    message = files.find(id)
    if message is None:
        raise NotFound(f"this session has no message {id!r:.100}", resource=id[:256], type="message")
    return message


def messages_after(files: SessionFiles, seq: int, limit: int, *, reasoning: bool, whole: bool = True) -> list[Message]:
    """`whole` puts stored outputs back."""
    messages: list[Message] = []
    count = files.coverage.count
    number = files.archives.holding(seq + 1, count) if seq < files.archived else count + 1
    while number <= count and len(messages) < limit:
        messages += [message for message in files.contents(number, reasoning=reasoning).messages if message.seq > seq]
        number += 1
    start = files.live.position_after(max(seq, files.archived))
    messages += files.live.messages[start : start + max(0, limit - len(messages))]
    del messages[limit:]
    if not reasoning:
        messages = [message.without_reasoning() for message in messages]
    chars = 0
    for index in [index for index, message in enumerate(messages) if message.stored] if whole else ():
        if chars > _PAGE_CHARS:
            return messages[:index]
        chars += sum(stored.chars for stored in messages[index].stored)
        messages[index] = restore(files, messages[index])
    return messages


def restore(files: SessionFiles, message: Message) -> Message:
    if not message.stored:
        return message
    outputs = {}
    for stored in message.stored:
        try:
            outputs[stored.id] = files.results.read(files.results.meta(stored.id))
        except (Damaged, NotFound):
            files.report((f"tool-results/{stored.id}", "only the preview of this output is left", None, None))
    return restored(message, outputs)
