"""`turnkeep import` and `turnkeep export`."""

import sys
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from turnkeep.cli import common, wait_for_summaries
from turnkeep.core.errors import InvalidArgument, NotFound

if TYPE_CHECKING:
    from turnkeep.core.results import Page
    from turnkeep.session import Session


def import_(
    file: Annotated[Path | None, typer.Argument(metavar="FILE", help="JSON, JSONL or .zst; - is stdin.")] = None,
    session_id: Annotated[
        str | None, typer.Option("--session", metavar="ID", help="The session to add to. Default: the file's name.")
    ] = None,
    format: Annotated[common.FormatName | None, typer.Option(help="Default: recognised from the file.")] = None,
    token_budget: Annotated[
        int | None, typer.Option(metavar="TOKENS", help="Save this budget with the session, and commit to keep to it.")
    ] = None,
    chat_model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Save whom contexts are for. It gives a margin and a budget.")
    ] = None,
    openviking: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Instead of a file: every user's sessions in this directory.")
    ] = None,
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
    """Add a transcript to a session.

    It reads the messages of OpenAI chat, OpenAI Responses and Anthropic, Vercel UI messages, an export, and the logs of
    Claude Code and Codex. A file with a fault stores nothing. Importing a file again stores only what has changed.
    """
    from turnkeep.core.keys import SessionKey
    from turnkeep.core.policies import SessionConfig
    from turnkeep.transcripts import import_transcript, read_transcript

    settings = common.model_settings(locals())
    if openviking is not None:
        for_a_file = (file, session_id, format, token_budget, chat_model, url)
        if any(option is not None for option in for_a_file) or user != common.DEFAULT or account != common.DEFAULT:
            raise typer.BadParameter(
                "--openviking keeps each session's own name, user and settings; pass only --data and the summariser's"
            )
        _import_openviking(openviking, data, settings, timeout if wait else None, as_json)
        return
    if file is None:
        raise typer.BadParameter("name a FILE, or pass --openviking DIR")
    if str(file) == "-":
        if session_id is None:
            raise typer.BadParameter("standard input has no name; pass --session ID")
        file = Path("/dev/stdin")
    # All that can be refused is refused before a store is made.
    transcript = read_transcript(file, format)
    if session_id is None:
        session_id = Path(file.name.removesuffix(".zst")).stem  # the same once Codex has compressed its log
    SessionKey(account, user, session_id).checked()
    SessionConfig.of({"token_budget": token_budget, "model": chat_model})
    with common.open_sessions(data, url, user, account, create=True, **settings) as store:
        session = store.session(session_id, token_budget=token_budget, model=chat_model)
        with common.progress("Importing", len(transcript.ids)) as advance:
            result = import_transcript(session, transcript, advance)
        info = session.info()
    for note in transcript.notes:
        common.warn(common.one_line(note))
    if as_json:
        common.print_json(result)
    else:
        known = len(transcript.messages) - result.added
        rest = f"; {known:,} {'was' if known == 1 else 'were'} already there" if known else ""
        common.say(f"Added {common.counted(result.added, 'message')} to {session_id!r} ({transcript.kind}){rest}.")
        if result.branch_ids:
            count = len(result.branch_ids)
            where = "a branch" if count == 1 else f"{count:,} branches"
            common.say(f"What was edited or taken back is on {where}; see `turnkeep branches`.")
        if result.later_messages:
            later = common.counted(result.later_messages, "later message")
            common.say(f"The file looks like an older copy, so the session keeps {later}; see `turnkeep remove`.")
    # Summarising starts only now, so that it cannot slow the messages on their way to the disk.
    if wait and info.uncovered_archives:
        with common.open_sessions(data, url, user, account, summarise=True, **settings) as store:
            wait_for_summaries.wait_until_covered(store.session(session_id, create=False), timeout)
        if not as_json:
            common.say(f"Summarised {common.counted(info.uncovered_archives, 'archive')}.")


def _import_openviking(
    source: Path, data: str | None, settings: dict[str, Any], timeout_seconds: float | None, as_json: bool
) -> None:
    from turnkeep.migrate import check_source, import_openviking

    if not source.expanduser().is_dir():
        raise NotFound(f"{source}: no such directory")
    check_source(source, common.store_location(data))
    with common.open_runtime(data, create=True, **settings) as runtime, common.progress("Importing") as advance:
        report = import_openviking(runtime, source, advance)
    common.print_report(report, as_json)
    unsettled = [session for session in report.sessions if session.uncovered_archives]
    if unsettled and timeout_seconds is not None:
        with common.open_runtime(data, summarise=True, adopt=False, **settings) as runtime:
            for imported in unsettled:
                session = runtime.session(imported.session_id, user=imported.user, account=imported.account)
                wait_for_summaries.wait_until_covered(session, timeout_seconds)
    if report.refused:
        raise InvalidArgument(f"{common.counted(report.refused, 'session')} could not be imported")


def export(
    session_id: Annotated[str | None, typer.Argument(metavar="[ID]", help="The session's id.")] = None,
    all_sessions: Annotated[bool, typer.Option("--all", help="All of the user's sessions, one to a line.")] = False,
    format: Annotated[
        common.FormatName | None,
        typer.Option(help="Default: as they were appended; with --json, native, which has their ids and times."),
    ] = None,
    last: Annotated[int | None, typer.Option(metavar="N", help="Only the last N messages.")] = None,
    after: Annotated[str | None, typer.Option(metavar="MESSAGE_ID", help="Only those after this message.")] = None,
    data: common.Data = None,
    url: common.Url = None,
    user: common.User = common.DEFAULT,
    account: common.Account = common.DEFAULT,
    as_json: common.AsJson = False,
) -> None:
    """Print a session's whole history as JSONL.

    Archived messages and stored tool outputs are in it; reasoning never is. `turnkeep import` reads it.
    """
    if all_sessions == (session_id is not None) or (all_sessions and (last, after) != (None, None)):
        raise typer.BadParameter("name a session, or pass --all without --last and --after")
    with common.open_sessions(data, url, user, account) as store:
        if all_sessions:
            from turnkeep import maintenance

            for exported in maintenance.export(store, format=format or "native"):
                print(common.json_text(exported))
            return
        session = store.session(session_id, create=False)
        format = format or ("native" if as_json else _appended_as(session))
        pages = session.pages(last, after=after, format=format, reasoning=False)
        first = next(pages)  # an error comes before any output
        final = (_print_result if as_json else _print_lines)(chain([first], pages))
    common.warn_of_gaps(final.gaps)


def _appended_as(session: "Session") -> common.FormatName:
    return cast(common.FormatName, next(iter(session.page(1).formats), "native"))


def _print_lines(pages: Iterable["Page"]) -> "Page":
    for page in pages:
        sys.stdout.writelines(f"{common.json_text(message)}\n" for message in page.messages)
    return page


def _print_result(pages: Iterable["Page"]) -> "Page":
    """One page that holds them all, written as it is read."""
    ids: list[str] = []
    formats: dict[str, None] = {}
    separator = "\n"
    sys.stdout.write('{"messages": [')
    for page in pages:
        ids += page.message_ids
        formats |= dict.fromkeys(page.formats)
        for message in page.messages:
            sys.stdout.write(separator + common.json_text(message))
            separator = ",\n"
    rest = page.model_copy(update={"message_ids": ids, "formats": list(formats)})
    print(f"\n], {common.json_text(rest.model_dump(exclude={'messages'}))[1:]}")
    return page


commands = [import_, export]
