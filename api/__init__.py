"""turnkeep: the conversation store for LLM agents that never loses a message."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from turnkeep.core.errors import (
    AlreadyExists,
    BudgetTooSmall,
    Closed,
    Conflict,
    Damaged,
    DiskFull,
    InvalidArgument,
    NotFound,
    NotServed,
    Overloaded,
    PermissionDenied,
    ReadOnly,
    SessionNotFound,
    StorageError,
    Timeout,
    TooLarge,
    TurnkeepError,
    Unauthenticated,
    Unavailable,
    UnsupportedFormat,
)

if TYPE_CHECKING:
    from turnkeep.actors.messages import SessionEvent
    from turnkeep.aio import AsyncRuntime, AsyncSession
    from turnkeep.budgets import token_budget_for
    from turnkeep.client import connect, connect_async
    from turnkeep.core.policies import AutoCommitPolicy, MemoryPolicy
    from turnkeep.core.results import Context
    from turnkeep.runtime import Runtime
    from turnkeep.session import Commit, Session

__version__ = "0.2.0"

# Loaded on first use, so that the command line starts at once.
_HOMES = {
    "AsyncRuntime": "aio",
    "AsyncSession": "aio",
    "AutoCommitPolicy": "core.policies",
    "Commit": "session",
    "Context": "core.results",
    "MemoryPolicy": "core.policies",
    "Runtime": "runtime",
    "Session": "session",
    "SessionEvent": "actors.messages",
    "connect": "client",
    "connect_async": "client",
    "token_budget_for": "budgets",
}

__all__ = [
    "AlreadyExists",
    "AsyncRuntime",
    "AsyncSession",
    "AutoCommitPolicy",
    "BudgetTooSmall",
    "Closed",
    "Commit",
    "Conflict",
    "Context",
    "Damaged",
    "DiskFull",
    "InvalidArgument",
    "MemoryPolicy",
    "NotFound",
    "NotServed",
    "Overloaded",
    "PermissionDenied",
    "ReadOnly",
    "Runtime",
    "Session",
    "SessionEvent",
    "SessionNotFound",
    "StorageError",
    "Timeout",
    "TooLarge",
    "TurnkeepError",
    "Unauthenticated",
    "Unavailable",
    "UnsupportedFormat",
    "connect",
    "connect_async",
    "token_budget_for",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'turnkeep' has no attribute {name!r}")
    return getattr(import_module(f"turnkeep.{_HOMES[name]}"), name)
