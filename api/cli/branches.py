"""`turnkeep branches` and `turnkeep switch`."""

from typing import Annotated

import typer

from turnkeep.cli import common

_PREVIEW_CHARS = 60


def branches(
    session_id: common.SessionId,
    data: common.Data = None,
    url: common.Url = None,
    user: common.User = common.DEFAULT,
    account: common.Account = common.DEFAULT,
    as_json: common.AsJson = False,
) -> None:
    """List what edits have set aside from a session."""
    with common.open_sessions(data, url, user, account) as store:
        found = store.session(session_id, create=False).branches()
    if as_json:
        common.print_json(found)
    elif not found:
        common.say(f"{session_id!r} has no branches.")
    else:
        rows = [
            (one.branch_id, one.created_at, one.after or "-", one.message_count, one.preview[:_PREVIEW_CHARS])
            for one in found
        ]
        common.print_table(("BRANCH", "SET ASIDE", "AFTER", "MESSAGES", "OPENS WITH"), rows)


def switch(
    session_id: common.SessionId,
    branch_id: Annotated[str, typer.Argument(metavar="BRANCH", help="As `turnkeep branches` lists it.")],
    data: common.Data = None,
    url: common.Url = None,
    user: common.User = common.DEFAULT,
    account: common.Account = common.DEFAULT,
    as_json: common.AsJson = False,
) -> None:
    """Bring a branch back, and set aside what it replaces."""
    with common.open_sessions(data, url, user, account) as store:
        result = store.session(session_id, create=False).switch(branch_id)
    if as_json:
        common.print_json(result)
        return
    common.say(f"Brought back {common.counted(len(result.message_ids), 'message')}.")
    if result.branch_id:
        common.say(f"What was there is now the branch {result.branch_id}.")


commands = [branches, switch]
