"""Checking what belongs to no one session: permissions, leftovers, search indexes and the summariser's settings."""

import os
import shutil
import sqlite3
import stat
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from turnkeep import erasing
from turnkeep.core.store.files import locks
from turnkeep.core.store.files.disk import names_in
from turnkeep.core.store.files.erasures import pending
from turnkeep.core.store.files.index import IndexFile
from turnkeep.core.store.files.store import Store
from turnkeep.core.summary.llm import DEFAULT_WINDOW, model_limits
from turnkeep.core.summary.summariser import Summariser
from turnkeep.engine import Engine
from turnkeep.maintenance.findings import Trouble, note
from turnkeep.settings import Settings
from turnkeep.sharding.state import read_state

_LOW_SPACE_BYTES = 64 * 2**20


def owner_of(store: Store) -> int:
    return os.stat(f"{store.root}/format.json").st_uid


def permissions(store: Store) -> Iterator[Trouble]:
    """The store's own folder is left as its owner made it. It may hold other files, or be a mount point."""
    owner = owner_of(store)
    for name in ("users", "unsettled", "trash"):
        top, wrong, foreign = f"{store.root}/{name}", [], []
        for path, found in _entries(top):
            wrong += [path] if _mode_for(found) else []
            foreign += [path] if found.st_uid != owner else []
        if wrong:
            what = f"Files and folders that are open to others, or closed to their owner: {len(wrong):,}."
            yield Trouble(top, what, "Make them private to their owner.", partial(_make_private, top))
        if foreign:
            what = f"Files and folders that the store's owner does not own: {len(foreign):,}. This is the first."
            yield Trouble(foreign[0], what, f"Run chown -R {owner} on the store, and run turnkeep as that user.")


def _entries(path: str) -> Iterator[tuple[str, os.stat_result]]:
    """Follows no link, and lists a folder only after it has been yielded."""
    with suppress(FileNotFoundError, PermissionError):
        found = os.lstat(path)
        if not stat.S_ISLNK(found.st_mode):
            yield path, found
        for name in sorted(os.listdir(path)) if stat.S_ISDIR(found.st_mode) else ():
            yield from _entries(f"{path}/{name}")


def _mode_for(found: os.stat_result) -> int | None:
    wanted = 0o700 if stat.S_ISDIR(found.st_mode) else 0o600
    return None if found.st_mode & (wanted | 0o077) == wanted else wanted


def _make_private(top: str) -> None:
    for path, found in _entries(top):
        if mode := _mode_for(found):
            with suppress(FileNotFoundError):
                os.chmod(path, mode)


def leftovers(engine: Engine) -> Iterator[Trouble]:
    store = engine.store
    for name in pending(store.machine, store.root):
        if _is_abandoned(store, path := f"{store.root}/{name}"):
            finish = partial(erasing.finish_pending, engine)
            yield Trouble(path, "Erasing a user was cut short, and their files are still here.", "Finish it.", finish)
    for name in names_in(store.disk, trash := f"{store.root}/trash"):
        if _is_abandoned(store, path := f"{trash}/{name}"):
            yield Trouble(path, "A deletion or a fork was cut short.", "Remove what it left.", store.empty_trash)
    for slot in state.in_transit if (state := read_state(store)) else ():
        yield Trouble(f"{store.root}/shard", f"Slot {slot} is between shards, unchecked.", "Finish `shards-move`.")
    for name in store.hint_names():
        if not store.read_hint(name) and store.disk.stamp(path := f"{store.hints_folder}/{name}"):
            yield Trouble(path, "This hint cannot be read.", "Remove it.", partial(store.disk.remove, path))
    if (free := shutil.disk_usage(store.root).free) < _LOW_SPACE_BYTES:
        yield Trouble(store.root, f"The disk has {free // 2**20} MiB left.", "Free some, or see `turnkeep gc`.")


def _is_abandoned(store: Store, folder: str) -> bool:
    with suppress(FileNotFoundError, NotADirectoryError), locks.guard(store.machine, folder, wait=False) as locked:
        return locked
    return False


def index(store: Store, user_folder: str) -> Iterator[Trouble]:
    file = IndexFile(store.machine, user_folder)
    with suppress(FileNotFoundError), locks.guard(store.machine, file.sessions_folder, wait=True):
        if not file.exists or store.disk.stamp(f"{file.path}-journal") or _is_sound(file.path):
            return  # a journal is the next search's to roll back
    if file.exists:
        yield Trouble(file.path, "The search index is damaged.", "Remove it. The next search makes it.", file.remove)


def _is_sound(path: str) -> bool:
    try:
        with closing(sqlite3.connect(f"{Path(path).as_uri()}?mode=rw", uri=True)) as db:
            if db.execute("PRAGMA user_version").fetchone()[0]:  # the check is spelled as a write, and never committed
                db.execute("INSERT INTO words (words, rank) VALUES ('integrity-check', 1)")
            return bool(db.execute("PRAGMA quick_check").fetchone()[0] == "ok")
    except (sqlite3.DatabaseError, UnicodeDecodeError):
        return False


def summariser(settings: Settings, chosen: Summariser) -> Iterator[Trouble]:
    """Calls no model. Failed calls show in the archives that they were for."""
    where = "settings"
    if not chosen.extracts_memories:
        if settings.model_url or settings.model_key:
            what = "A model's URL or key is set, but no model is named, so the built-in summariser is used."
            yield Trouble(where, what, "Set TURNKEEP_MODEL to a litellm model name.")
        else:
            yield note(where, "No model is set here, so the built-in summariser is used.")
    elif settings.model and chosen.name == settings.model:
        if settings.model_url and not settings.model_url.lower().startswith(("http://", "https://")):
            yield Trouble(where, "The model's URL does not start with http:// or https://.", "Set TURNKEEP_MODEL_URL.")
        known = model_limits(settings.model).max_input_tokens
        if not known and not settings.model_window:
            what = f"The window of {settings.model} is not known, so {DEFAULT_WINDOW:,} tokens are assumed."
            yield note(where, what, "Set TURNKEEP_MODEL_WINDOW.")
        elif known and (settings.model_window or 0) > known:
            what = f"The window is set to {settings.model_window:,} tokens; litellm gives this model {known:,}."
            yield note(where, what, "If calls are refused as too long, lower TURNKEEP_MODEL_WINDOW.")
    if (settings.extraction_token_budget or 0) > (room := chosen.input_tokens()):
        yield note(where, f"The extraction token budget is more than the summariser can take, so {room:,} is used.")
