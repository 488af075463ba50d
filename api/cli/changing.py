"""`turnkeep commit` and `turnkeep delete`."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

from turnkeep.cli import common, wait_for_summaries

if TYPE_CHECKING:
    from turnkeep.core.results import Committed

_REASONS = {
    "no_messages": "there are no live messages",
    "all_within_keep_window": "every live message is to be kept",
    "already_archived": "that message is archived already",
}


def commit(
    session_id: common.SessionId,
    keep_recent_count: Annotated[
        int, typer.Option(metavar="N", help="Keep the last N messages, widened to whole Steps.")
    ] = 0,
    retention_mode: Annotated[
        Literal["turn_budget"] | None, typer.Option(help="Keep Turns instead of a count.")
    ] = None,
    keep_recent_turn_count: Annotated[
        int | None, typer.Option(metavar="N", help="With turn_budget: the most Turns to keep. Default 3.")
    ] = None,
    retained_message_token_budget: Annotated[
        int | None, typer.Option(metavar="TOKENS", help="With turn_budget: their tokens. Default 12,000.")
    ] = None,
    min_raw_tail_steps: Annotated[
        int | None, typer.Option(metavar="N", help="With turn_budget: Steps to keep of a cut Turn. Default 1.")
    ] = None,
    up_to_message_id: Annotated[str | None, typer.Option(metavar="ID", help="Archive through this message.")] = None,
    commit_message_count: Annotated[
        int | None, typer.Option(metavar="N", help="Archive the oldest N live messages.")
    ] = None,
    enable_working_memory: Annotated[
        bool | None,
        typer.Option(
            "--enable-working-memory/--no-enable-working-memory",
            help="Without it, what is archived leaves the context unsummarised. Default: the session's, else on.",
        ),
    ] = None,
    reset_context: Annotated[
        bool, typer.Option("--reset-context", help="Archive everything and empty the context at once.")
    ] = False,
    wait: wait_for_summaries.Wait = True,
    timeout: wait_for_summaries.Timeout = wait_for_summaries.TIMEOUT_SECONDS,
    model: common.Model = None,
    model_url: common.ModelUrl = None,
    model_key: common.ModelKey = None,
    model_window: common.ModelWindow = None,
    model_options: common.ModelOptions = None,
    fallback_model: common.FallbackModel = None,
    fallback_model_window: common.FallbackModelWindow = None,
    fallback_model_options: common.FallbackModelOptions = None,
    extraction_token_budget: common.ExtractionTokenBudget = None,
    data: common.Data = None,
    url: common.Url = None,
    user: common.User = common.DEFAULT,
    account: common.Account = common.DEFAULT,
    as_json: common.AsJson = False,
) -> None:
    """Archive old messages and summarise them.

    With no option, every message is archived but those that are pinned and a Step that is still open.
    """
    from turnkeep.core.requests import Commit

    given = locals()
    request = Commit.of({name: given[name] for name in Commit.model_fields})
    with common.open_sessions(data, url, user, account, summarise=wait, **common.model_settings(given)) as store:
        session = store.session(session_id, create=False)
        result = session.commit(**dict(request))
        if as_json:
            common.print_json(result)
        else:
            _describe(result)
        if wait:
            wait_for_summaries.wait_until_covered(session, timeout)
        if wait and result.archived and not as_json:
            made = [archive for archive in session.archives() if archive.archive_id in result.archive_ids]
            names = dict.fromkeys(archive.summariser for archive in made if archive.summariser)
            if names:
                common.say(f"Summarised by: {', '.join(names)}.")
            degraded = sum(archive.degraded for archive in made)
            if degraded:
                common.warn(
                    f"warning: the model failed on {common.counted(degraded, 'archive')}; see `turnkeep archives`"
                )


def _describe(result: "Committed") -> None:
    if result.reason:
        common.say(f"Nothing was archived: {_REASONS[result.reason]}.")
        return
    ids = result.archive_ids
    made = ids[0] if len(ids) == 1 else f"{len(ids):,} archives, {ids[0]} to {ids[-1]}"
    common.say(f"Made {made}. {common.counted(result.estimated_active_tokens, 'token')} stay live.")
    if result.budget_exceeded:
        common.say("That is over the budget, because the newest query and Step always stay.")


def delete(
    session_id: common.SessionId,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    data: common.Data = None,
    url: common.Url = None,
    user: common.User = common.DEFAULT,
    account: common.Account = common.DEFAULT,
    as_json: common.AsJson = False,
) -> None:
    """Remove a session for good."""
    with common.open_sessions(data, url, user, account) as store:
        session = store.session(session_id, create=False)
        if not yes:
            messages = common.counted(session.info().total_message_count, "message")
            typer.confirm(f"Remove {session_id!r} and its {messages} for good?", abort=True, err=True)
        session.delete()
    if as_json:
        common.print_json({"session_id": session_id})
    else:
        common.say(f"Removed {session_id!r}.")


commands = [commit, delete]
