"""`turnkeep remove`, `turnkeep unpin` and `turnkeep redact`."""

import sys
from typing import Annotated

import typer

from turnkeep.cli import common
from turnkeep.cli.common import counted, say


def remove(
    session_id: common.SessionId,
    message_id: Annotated[str, typer.Argument(metavar="MESSAGE_ID", help="As `turnkeep export --json` shows it.")],
    data: common.Data = None,
    url: common.Url = None,
    user: common.User = common.DEFAULT,
    account: common.Account = common.DEFAULT,
    as_json: common.AsJson = False,
) -> None:
    """Take one message out of the conversation. It is kept on a branch."""
    with common.open_sessions(data, url, user, account) as store:
        removal = store.session(session_id, create=False).remove(message_id)
    if as_json:
        common.print_json(removal)
    else:
        say(f"Moved {counted(len(removal.message_ids), 'message')} to the branch {removal.branch_id}.")


def unpin(
    session_id: common.SessionId,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The name that it was pinned under.")],
    data: common.Data = None,
    url: common.Url = None,
    user: common.User = common.DEFAULT,
    account: common.Account = common.DEFAULT,
    as_json: common.AsJson = False,
) -> None:
    """Take a named pin out of the context. It stays in the history."""
    with common.open_sessions(data, url, user, account) as store:
        unpinned = store.session(session_id, create=False).unpin(name)
    if as_json:
        common.print_json(unpinned)
    else:
        say(f"Unpinned {counted(len(unpinned.message_ids), 'message')}.")


def redact(
    text: Annotated[
        str, typer.Argument(metavar="TEXT", help="Exactly as it was written. - reads it from standard input.")
    ],
    session_id: Annotated[
        str | None, typer.Option("--session", metavar="ID", help="Default: all of the user's sessions.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    data: common.Data = None,
    url: common.Url = None,
    user: common.User = common.DEFAULT,
    account: common.Account = common.DEFAULT,
    as_json: common.AsJson = False,
) -> None:
    """Replace a text by a mask wherever it is stored, for good."""
    from turnkeep.core.requests import Redact

    if text == "-":
        if not yes:
            raise typer.BadParameter("standard input cannot also answer a question; pass --yes")
        text = sys.stdin.read().removeprefix("\ufeff").rstrip("\r\n")
    Redact.of({"text": text})
    with common.open_sessions(data, url, user, account) as store:
        if not yes:
            where = f"every session of user {user!r}" if session_id is None else repr(session_id)
            typer.confirm(f"Redact this text in {where}, for good?", abort=True, err=True)
        scope = store if session_id is None else store.session(session_id, create=False)
        redacted = scope.redact(text)
    if as_json:
        common.print_json(redacted)
    elif not redacted.session_ids:
        say("The text was not found.")
    else:
        sessions = counted(len(redacted.session_ids), "session")
        say(f"Redacted it in {sessions}, changing {counted(redacted.messages, 'message')}.")


commands = [remove, unpin, redact]
