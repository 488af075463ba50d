"""Reading a context. `core.context.reader` does the work, and remembers it from one read to the next."""

from turnkeep.core import requests
from turnkeep.core.operations.open_session import OpenSession
from turnkeep.core.results import Context


def read_context(session: OpenSession, request: requests.ReadContext) -> Context:
    return session.contexts.read(request, shared=isinstance(request, requests.ReadSharedContext))
