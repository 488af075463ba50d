"""`turnkeep info` and `turnkeep configure`."""

import json
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from turnkeep.cli import common
from turnkeep.core.errors import InvalidArgument

if TYPE_CHECKING:
    from turnkeep.core.results import SessionInfo


def info(
    session_id: common.SessionId,
    data: common.Data = None,
    url: common.Url = None,
    user: common.User = common.DEFAULT,
    account: common.Account = common.DEFAULT,
    as_json: common.AsJson = False,
) -> None:
    """Show a session's title, settings, counts and usage."""
    with common.open_sessions(data, url, user, account) as store:
        _show(store.session(session_id, create=False).info(), as_json)


def configure(
    session_id: common.SessionId,
    title: Annotated[str | None, typer.Option(metavar="TEXT", help="An empty one removes it.")] = None,
    metadata: Annotated[str | None, typer.Option(metavar="JSON", help="An object, in place of the one before.")] = None,
    recall: Annotated[Literal["session", "user", "off"] | None, typer.Option(help="What contexts recall from.")] = None,
    token_budget: Annotated[int | None, typer.Option(metavar="TOKENS", help="The default for contexts.")] = None,
    data: common.Data = None,
    url: common.Url = None,
    user: common.User = common.DEFAULT,
    account: common.Account = common.DEFAULT,
    as_json: common.AsJson = False,
) -> None:
    """Change a session's title, metadata, recall or budget."""
    changes: dict[str, Any] = {}
    if title is not None:
        changes["title"] = title or None
    if metadata is not None:
        try:
            changes["metadata"] = json.loads(metadata)
        except (ValueError, RecursionError) as error:
            raise InvalidArgument(f"metadata: expected a JSON object: {error}") from None
    if recall is not None:
        changes["recall"] = None if recall == "off" else recall
    if token_budget is not None:
        changes["token_budget"] = token_budget
    if not changes:
        raise InvalidArgument("give at least one of --title, --metadata, --recall and --token-budget")
    with common.open_sessions(data, url, user, account) as store:
        _show(store.session(session_id, create=False).configure(**changes), as_json)


def _show(found: "SessionInfo", as_json: bool) -> None:
    if as_json:
        common.print_json(found)
        return
    usage = found.usage
    lines = {
        "Title": found.title or "-",
        "Metadata": json.dumps(found.metadata, ensure_ascii=False),
        "Messages": f"{found.total_message_count:,}, of which {found.message_count:,} are live",
        "Token budget": found.effective_token_budget or "-",
        "Recall": found.recall or "off",
        "Usage": f"{common.counted(usage.requests, 'request')}, with {usage.input_tokens:,} tokens in "
        f"and {usage.output_tokens:,} out",
    }
    for label, value in lines.items():
        common.say(f"{label}: {common.one_line(value)}")
    common.warn_of_gaps(found.gaps)


commands = [info, configure]
