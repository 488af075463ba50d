"""Erasing a user."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from turnkeep.engine import Engine


def erase_user(engine: "Engine", account: str, user: str) -> None:
    raise NotImplementedError


def finish_pending(engine: "Engine") -> None:
    pass
