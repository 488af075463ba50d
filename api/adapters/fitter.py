"""Gives a framework contexts in its own type, and fits a request again when others have added to it."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from turnkeep.adapters.transcript import Transcript, shared_length
from turnkeep.core.values import Json

M = TypeVar("M")

_MAX_EPOCHS = 4  # one request is fitted once for each middleware that adds to it


class Fitter(Generic[M]):
    """`convert` turns chat messages into the host's, given the context so far. `bodies` gives one's chat messages."""

    def __init__(
        self,
        transcript: Transcript[M],
        convert: Callable[[list[Json], list[M]], list[M]],
        bodies: Callable[[M], list[Json]],
    ) -> None:
        self._transcript = transcript
        self._convert = convert
        self._bodies = bodies
        self._epochs: dict[str, tuple[int, list[M]]] = {}  # how many chat messages, and what they became

    def context(self, beside: Sequence[Any]) -> list[M]:
        """Within an epoch, only the messages that are new have to be converted."""
        context = self._transcript.access.context("openai", beside)
        self._transcript.writer.receipt = context.receipt
        count, shown = self._epochs.pop(context.epoch, (0, []))
        if count > len(context.messages):
            count, shown = 0, []
        shown = shown + self._convert(context.messages[count:], shown)
        self._epochs[context.epoch] = (len(context.messages), shown)
        if len(self._epochs) > _MAX_EPOCHS:
            del self._epochs[next(iter(self._epochs))]
        return shown.copy()

    def refit(self, shown: list[M], messages: list[M], beside: Sequence[Any]) -> tuple[list[M], list[M]]:
        """Others have made the context `shown` into `messages`. Returns both anew, with room for what they added.

        They may have put messages around it, and rewritten its last one. A request that they have rewritten further
        is theirs, and stays as it is: a new context would undo their work.
        """
        if not shown or shown[0] not in messages:
            return shown, messages
        first = messages.index(shown[0])
        same = shared_length(shown, messages[first : first + len(shown)])
        opening, closing, rewritten = messages[:first], messages[first + same :], shown[same:]
        if len(rewritten) > 1:
            return shown, messages
        added = [body for message in (*opening, *closing) for body in self._bodies(message)]
        replaced = [body for message in rewritten for body in self._bodies(message)]
        again = self.context([*beside, *(body for body in added if body not in replaced)])
        stop = len(again) - len(rewritten)
        if [body for message in again[stop:] for body in self._bodies(message)] != replaced:
            return shown, messages
        return again, [*opening, *again[:stop], *closing]

    def tighten(self, error: BaseException) -> bool:
        """Whether `error` says that the last context was too long, and the next will be shorter."""
        return self._transcript.access.session.tighten(error, receipt=self._transcript.writer.receipt)
