"""Checking a session's branches. The caller holds its lock."""

from collections.abc import Callable, Iterator

from turnkeep.core.store.files.branches import BranchFiles
from turnkeep.core.store.files.session_store import FileSessionStore
from turnkeep.core.store.troubles import Trouble
from turnkeep.core.sync.branches import named_by, serials_of


def branch_troubles(session: FileSessionStore, tidy: Callable[[], object], restore: str) -> Iterator[Trouble]:
    """`tidy` is the repair, and `restore` the advice for what is lost."""
    files = BranchFiles(session.root.machine, session.folder)
    if not files.is_settled():
        yield Trouble(files.folder, "A crash has cut a sync or a switch short.", "Clear up after it.", tidy)
    branches = files.branches()
    missing = named_by(branches)
    missing -= {message.serial for message in (*files.shelved(missing), *session.state.live.messages)}
    for number in range(session.state.coverage.count, 0, -1):
        if missing:
            missing -= {message.serial for message in session.contents(number).messages}
    for name in files.unreadable:
        yield Trouble(f"{files.folder}/{name}", "It has lines that cannot be read.", restore)
    for branch in branches:
        lost = len(missing.intersection(serials_of(branch))) if missing else 0
        if lost:
            yield Trouble(files.folder, f"Messages of the branch {branch.id} that are missing: {lost}.", restore)
