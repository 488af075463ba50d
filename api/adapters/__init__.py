"""turnkeep inside agent frameworks. Each module here imports only its own framework."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        problem = f"this adapter needs {error.name}; install turnkeep[{extra}], as with pip install '.[{extra}]'"
        raise ModuleNotFoundError(problem, name=error.name) from None
