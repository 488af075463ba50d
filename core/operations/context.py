"""Reading a context. `core.context.reader` does the work, and remembers it from one read to the next."""

import logging

from turnkeep.core import requests
from turnkeep.core.errors import Stale, TurnkeepError
from turnkeep.core.formats import FORMATS
from turnkeep.core.operations.open_session import OpenSession
from turnkeep.core.results import Context

_logger = logging.getLogger("turnkeep")


def read_context(session: OpenSession, request: requests.ReadContext) -> Context:
    contexts = session.contexts
    context = contexts.read(request, shared=isinstance(request, requests.ReadSharedContext))
    format = FORMATS[request.format]
    if format.for_provider and context.receipt and contexts.receipt:
        try:
            contexts.served.note(format, contexts.receipt.prefix)
        except Stale:
            raise
        except TurnkeepError as error:  # a store that cannot be written can still be read
            _logger.warning("session %r: could not note which context was read: %s", session.key.id, error)
    return context
