"""The tools with which an agent gets back what its context has left out."""

from typing import TYPE_CHECKING, Any

from turnkeep.core.values import Json

if TYPE_CHECKING:
    from turnkeep.session import Session


def schemas(format: str) -> list[Json]:
    raise NotImplementedError


def run(session: "Session", call: Any, format: str) -> Json | None:
    raise NotImplementedError
