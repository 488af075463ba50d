"""Fork safety, for the whole package. No other module registers a handler or compares process ids.

A forked child has all of its parent's memory and descriptors, and only the thread that forked. Whatever another thread
was doing stays half done there, and whatever lock it held stays held. There are three remedies:

- Work that must not be left half done, such as an import or a call into SQLite, runs under a `guard` or in one of some
  `Slots`. A fork waits until it can hold them all.
- Such work that may also wait minutes for a server runs as `awaited`. A fork waits for it too, but only so long.
- An object that owns threads, locks or descriptors registers with `in_child`, and starts afresh there.

A fork takes the slots first, and then the guards. So work in a slot may take a guard, but work under a guard must take
neither a slot nor another guard.
"""

import codecs
import concurrent.futures.thread  # noqa: F401  (for its handler, as with logging)
import logging  # noqa: F401  (its handler has to be older than ours, so that a fork takes its lock after our guards)
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeVar

T = TypeVar("T")

AWAIT_SECONDS = 5.0

_PAUSE_SECONDS = 0.001

_slots: list[AbstractContextManager[Any]] = []
_guards: list[AbstractContextManager[Any]] = []
_awaited: set[threading.Event] = set()  # each is set when its work ends
_resets: weakref.WeakKeyDictionary[Any, Callable[[Any], object]] = weakref.WeakKeyDictionary()
_held_by_forks: dict[int, ExitStack] = {}  # by the thread that forks


def guard() -> AbstractContextManager[Any]:
    """A lock that no fork happens under. It lasts as long as the process, so make it at the top of a module."""
    lock = threading.RLock()
    _guards.append(lock)
    return lock


@contextmanager
def awaited(start_guard: AbstractContextManager[Any]) -> Iterator[None]:
    """The next fork waits up to AWAIT_SECONDS for the block, which by then should only be waiting itself.

    It starts under `start_guard`, so never during a fork. It must take no guard and no slot.
    """
    ended = threading.Event()
    try:
        with start_guard:
            _awaited.add(ended)
        yield
    finally:
        _awaited.discard(ended)
        ended.set()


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
    _wait_for_awaited()  # while other threads can still go on
    for lock in (*_slots, *_guards):
        held.enter_context(lock)
    _wait_for_awaited()  # for what has started meanwhile


def _wait_for_awaited() -> None:
    deadline = time.monotonic() + AWAIT_SECONDS
    for ended in list(_awaited):
        ended.wait(deadline - time.monotonic())
        _awaited.discard(ended)


def _release_all() -> None:
    _held_by_forks.pop(threading.get_ident()).close()


def _start_child() -> None:
    _release_all()
    _held_by_forks.clear()
    for owner, reset in list(_resets.items()):
        reset(owner)


# Python imports a codec at its first use, on whichever thread that is, and under no guard.
codecs.lookup("utf-8-sig")
codecs.lookup("utf-16-be")

os.register_at_fork(before=_hold_all, after_in_parent=_release_all, after_in_child=_start_child)
