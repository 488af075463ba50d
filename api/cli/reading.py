"""The commands that only read: `context`, `sessions`, `archives` and `search`."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

from turnkeep.cli import common, showing
from turnkeep.core.errors import InvalidArgument, TurnkeepError

if TYPE_CHECKING:
    from turnkeep.session import Session

_SESSIONS_SHOWN = 200  # each row opens its session


def context(
    session_id: common.SessionId,
    token_budget: Annotated[
        int | None, typer.Option(metavar="TOKENS", help="Default: the session's, else 128,000. 0: the counts alone.")
    ] = None,
    format: Annotated[common.FormatName, typer.Option(help="A provider's format is ready to send.")] = "native",
    explain: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Say where this text is now, and how to get it back.")
    ] = None,
    data: common.Data = None,
    url: common.Url = None,
    user: common.User = common.DEFAULT,
    account: common.Account = common.DEFAULT,
    as_json: common.AsJson = False,
) -> None:
    """Show what the model would be sent."""
    from turnkeep.core.policies import DEFAULT_TOKEN_BUDGET

    if explain is not None and url is not None:
        raise InvalidArgument("--explain reads the store itself; pass --data, on the daemon's machine")
    with common.open_sessions(data, url, user, account) as store:
        session = store.session(session_id, format=format, create=False)
        if explain is not None:
            from turnkeep.maintenance.explain import explain as locate

            common.print_report(locate(store, session, explain, token_budget), as_json)
            return
        result = session.context(token_budget)
        if token_budget is None:
            token_budget = session.info().effective_token_budget or DEFAULT_TOKEN_BUDGET
    if as_json:
        common.print_json(result)
    else:
        showing.print_context(result, format, token_budget)
    common.warn_of_gaps(result.gaps)


def sessions(
    limit: Annotated[
        int | None, typer.Option(min=1, metavar="N", help=f"Default: {_SESSIONS_SHOWN}; with --json, all.")
    ] = None,
    after: Annotated[str | None, typer.Option(metavar="ID", help="Start after this session.")] = None,
    order: Annotated[Literal["id", "recent"], typer.Option(help="recent: the newest message first.")] = "id",
    metadata: Annotated[
        str | None, typer.Option(metavar="JSON", help='Only those with these values, such as {"team": "a"}.')
    ] = None,
    data: common.Data = None,
    url: common.Url = None,
    user: common.User = common.DEFAULT,
    account: common.Account = common.DEFAULT,
    as_json: common.AsJson = False,
) -> None:
    """List a user's sessions."""
    from turnkeep.core.requests import ListSessions

    wanted = ListSessions.of({"metadata": metadata}).metadata
    try:
        store = common.open_sessions(data, url, user, account)
    except common.NoStore as error:
        common.warn(common.one_line(error.message))
        if as_json:
            common.print_json([])
        return
    with store:
        if as_json:
            common.print_json(store.sessions(order=order, metadata=wanted, after=after, limit=limit))
            return
        limit = limit or _SESSIONS_SHOWN
        found = store.sessions(order=order, metadata=wanted, after=after, limit=limit + 1)
        rows = [
            (e.session_id, e.mod_time, *_counts(store.session(e.session_id, create=False)), e.title or "")
            for e in found[:limit]
        ]
    if not rows:
        what = "such sessions" if wanted else "sessions"
        if after is not None:
            what += " after that one"
        common.say(f"The user {user!r} has no {what}.")
        return
    common.print_table(("SESSION", "CHANGED", "MESSAGES", "LIVE", "COMMITS", "NOTE", "TITLE"), rows)
    if len(found) > limit:
        common.warn(f"There are more: pass --after {found[limit - 1].session_id!r}.")


def _counts(session: "Session") -> tuple[int | None, int | None, int | None, str]:
    try:
        info = session.info()
    except TurnkeepError as error:  # one bad session must not hide the rest
        return None, None, None, error.message
    counts = {"uncovered archive": info.uncovered_archives, "gap": len(info.gaps)}
    note = ", ".join(common.counted(count, what) for what, count in counts.items() if count)
    return info.total_message_count, info.message_count, info.commit_count, note


def archives(
    session_id: common.SessionId,
    archive_id: Annotated[str | None, typer.Argument(metavar="[ARCHIVE]", help="Such as archive_001.")] = None,
    format: Annotated[common.FormatName, typer.Option(help="Of that archive's messages.")] = "native",
    data: common.Data = None,
    url: common.Url = None,
    user: common.User = common.DEFAULT,
    account: common.Account = common.DEFAULT,
    as_json: common.AsJson = False,
) -> None:
    """List a session's archives, or show one."""
    with common.open_sessions(data, url, user, account) as store:
        session = store.session(session_id, format=format, create=False)
        result = session.archives() if archive_id is None else session.archive(archive_id)
    if as_json:
        common.print_json(result)
    elif not result:
        common.say(f"{session_id!r} has no archives.")
    elif isinstance(result, list):
        showing.print_archives(result)
    else:
        for heading, text in (("overview", result.overview), ("checkpoint", result.checkpoint)):
            if text:
                showing.print_block(heading, text)
        showing.print_messages(result.messages, format)
        showing.print_archives([result])


def search(
    words: Annotated[list[str], typer.Argument(metavar="WORDS...", help="Plain text, never query syntax.")],
    session_id: Annotated[
        str | None, typer.Option("--session", metavar="ID", help="Default: all of the user's sessions and memories.")
    ] = None,
    limit: Annotated[int, typer.Option(metavar="N", help="The most hits to show.")] = 10,
    data: common.Data = None,
    url: common.Url = None,
    user: common.User = common.DEFAULT,
    account: common.Account = common.DEFAULT,
    as_json: common.AsJson = False,
) -> None:
    """Find messages, archived or not."""
    with common.open_sessions(data, url, user, account) as store:
        scope = store if session_id is None else store.session(session_id, create=False)
        hits = scope.search(" ".join(words), limit)
    if as_json:
        common.print_json({"hits": hits})
        return
    for hit in hits:
        what = hit.memory_type or hit.role or hit.kind
        showing.print_block(
            f"{hit.session_id}  {hit.message_id}  {what}  {hit.created_at}  {hit.score:.2f}", hit.snippet
        )
    if not hits:
        common.say("Nothing matches.")


commands = [context, sessions, archives, search]
