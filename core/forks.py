"""Fork safety, for the whole package. No other module registers a handler or compares process ids.

A forked child has all of its parent's memory and descriptors, and only the thread that forked. Whatever another thread
was doing stays half done there, and whatever lock it held stays held. There are two remedies:

- Work that must not be left half done, such as an import or a call into SQLite, runs under a `guard` or in one of some
  `Slots`. A fork waits until it can hold them all.
- An object that owns threads, locks or descriptors registers with `in_child`, and starts afresh there.

A fork takes the slots first, and then the guards. So work in a slot may take a guard, but work under a guard must take
neither a slot nor another guard.
"""

import logging  # noqa: F401  (its handler has to be older than ours, so that a fork takes its lock after our guards)
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")

_PAUSE_SECONDS = 0.001
_IMPORT_MACHINERY = "<frozen importlib"  # how the name of its code's file starts

_slots: list[AbstractContextManager[Any]] = []
_guards: list[AbstractContextManager[Any]] = []
_resets: weakref.WeakKeyDictionary[Any, Callable[[Any], object]] = weakref.WeakKeyDictionary()
_held_by_forks: dict[int, ExitStack] = {}  # by the thread that forks


def guard() -> AbstractContextManager[Any]:
    """A lock that no fork happens under. It lasts as long as the process, so make it at the top of a module."""
    lock = threading.RLock()
    _guards.append(lock)
    return lock


@contextmanager
def imports_under(lock: AbstractContextManager[Any]) -> Iterator[None]:
    """Has this thread hold a guard during each import in the block, for a library that imports in mid-call.

    The whole call may take minutes, which no fork should wait for. Only a profile function hears of both the start and
    the end of an import. It slows the code down, so use this sparingly. A profiler that is running is left alone.
    """
    if sys.getprofile() is not None:
        yield
        return
    held = ExitStack()
    outermost: FrameType | None = None

    def follow(frame: FrameType, event: str, _: object) -> None:
        nonlocal outermost
        if event == "call" and outermost is None and frame.f_code.co_filename.startswith(_IMPORT_MACHINERY):
            held.enter_context(lock)
            outermost = frame
        elif event == "return" and frame is outermost:
            outermost = None
            held.close()

    with held:
        try:
            sys.setprofile(follow)
            yield
        finally:
            sys.setprofile(None)


class Slots:
    """Like a guard, but `count` threads may be inside at once: `with slots.free_one(): ...`.

    They are plain locks because an interrupt can make a Semaphore, which is written in Python, lose count.
    """

    def __init__(self, count: int) -> None:
        self._locks = [threading.Lock() for _ in range(count)]
        _slots.extend(self._locks)

    def free_one(self) -> AbstractContextManager[Any]:
        while True:
            for lock in self._locks:
                if not lock.locked():
                    return lock
            time.sleep(_PAUSE_SECONDS)


def in_child(owner: T, reset: Callable[[T], object]) -> None:
    """Has `reset(owner)` called in every forked child, for as long as `owner` lives.

    Give the class's function, such as `Pool._reset`: a bound method would keep its owner alive.
    """
    _resets[owner] = reset


def _hold_all() -> None:
    held = _held_by_forks[threading.get_ident()] = ExitStack()
    for lock in (*_slots, *_guards):
        held.enter_context(lock)


def _release_all() -> None:
    _held_by_forks.pop(threading.get_ident()).close()


def _start_child() -> None:
    _release_all()
    _held_by_forks.clear()
    for owner, reset in list(_resets.items()):
        reset(owner)


os.register_at_fork(before=_hold_all, after_in_parent=_release_all, after_in_child=_start_child)
