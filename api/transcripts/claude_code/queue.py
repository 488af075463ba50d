"""What the user typed while the model worked, once.

Such a prompt is logged as a `queue-operation` when it is typed. It then comes again as a user's line if it waited for
the next Turn, as a `queued_command` attachment if it joined the running one, or in some versions not at all. So the
operation stands for the prompt only if neither follows, and the user did not take it back to edit it.
"""

import re
from collections import deque

from turnkeep.core.values import Json
from turnkeep.transcripts.claude_code.records import Record, blocks_of, text_of
from turnkeep.transcripts.entries import object_or_empty, text_or_none

_COMMAND = re.compile(r"/[\w:-]+(?:\s|\Z)")
_MOST_WAITING = 100  # prompts that are looked through for a later copy


def with_queued_prompts(records: list[Record]) -> list[Record]:
    """The records, with a user's line in place of the one that best stands for each queued prompt."""
    uuids = {record.uuid for record in records if record.role and record.uuid}
    queue = _Queue()
    result = []
    for record in records:
        fields = record.fields
        attachment = object_or_empty(fields.get("attachment"))
        if attachment.get("type") == "queued_command":
            prompt = _prompt(record, attachment.get("prompt"), attachment)
            queue.deliver(prompt)
            is_repeated = text_or_none(attachment.get("source_uuid")) in uuids
            if prompt.text and attachment.get("commandMode") in (None, "prompt") and not is_repeated:
                record = prompt
        elif fields.get("type") == "queue-operation" and fields.get("operation") == "enqueue":
            record = _prompt(record, fields.get("content"), {})
            queue.add(record)
        elif fields.get("type") == "queue-operation":
            queue.operate(fields)
        elif record.role == "user" and not record.results:
            queue.deliver(record)
        elif record.role == "assistant":
            queue.settle()
        result.append(record)
    return [record for record in result if record not in queue.needless]


def _prompt(record: Record, content: object, about: Json) -> Record:
    marks = {name: about[name] for name in ("isMeta", "origin") if name in about}
    prompt = Record(record.place, record.fields | marks | {"message": {"role": "user", "content": content}})
    prompt.is_queued = True
    return prompt


class _Queue:
    """Follows the operations, and finds the enqueued prompts that are `needless`: logged again, or taken back."""

    def __init__(self) -> None:
        self.needless: set[Record] = set()
        self._waiting: deque[Record] = deque(maxlen=_MOST_WAITING)
        self._leaving: deque[Record] = deque(maxlen=_MOST_WAITING)  # out of the queue, with no reply since
        self._dequeued: set[Record] = set()

    def add(self, prompt: Record) -> None:
        self._waiting.append(prompt)
        if not prompt.text or _COMMAND.match(prompt.text):
            self.needless.add(prompt)

    def operate(self, fields: Json) -> None:
        operation, text = fields.get("operation"), text_of(blocks_of(fields.get("content")))
        named = [prompt for prompt in self._waiting if not text or prompt.text == text]
        if operation == "popOne":
            named = named[-1:]
        elif operation != "popAll":
            named = named[:1]
        for prompt in named:
            self._waiting.remove(prompt)
            if operation in ("popAll", "popOne") or fields.get("reason") == "pulled_back":
                self.needless.add(prompt)
                continue
            self._leaving.append(prompt)
            if operation == "dequeue":
                self._dequeued.add(prompt)

    def deliver(self, record: Record) -> None:
        """Prompts that are dequeued together become one line, in which pasted text and images may be spelled out."""
        for prompts in (self._leaving, self._waiting):
            same = [prompt for prompt in prompts if prompt.text == record.text][:1]
            if not same and not record.is_queued:
                same = [prompt for prompt in prompts if prompt in self._dequeued and prompt not in self.needless]
            self.needless.update(same)
            if same and prompts is self._leaving:
                self._leaving = deque((p for p in prompts if p not in same), maxlen=_MOST_WAITING)
                return
            if same:
                self._waiting.remove(same[0])

    def settle(self) -> None:
        """The model has gone on, so the same words after this are said again."""
        self._leaving.clear()
        self._dequeued.clear()
