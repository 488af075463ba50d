"""The commands that look after a whole store."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Annotated

import typer

from turnkeep.cli import common
from turnkeep.cli.common import counted, say

if TYPE_CHECKING:
    from turnkeep.maintenance import Copy, Report

_COLOURS = {"problem": "red", "mended": "green"}


def backup(
    destination: Annotated[str, typer.Argument(metavar="DEST", help="A new or empty folder.")],
    data: common.Data = None,
    as_json: common.AsJson = False,
) -> None:
    """Copy the store while it is in use. The copy opens as a store."""
    from turnkeep import maintenance

    with common.open_runtime(data, upgrade=False) as runtime:
        copy = maintenance.backup(runtime, destination)
    if as_json:
        common.print_json(copy)
    else:
        say(f"Copied {counted(copy.sessions, 'session')}, {counted(copy.messages, 'message')}, to {copy.destination}.")


def copy(
    sources: Annotated[list[str], typer.Argument(metavar="SOURCE...", help="Each a folder, or a database's URL.")],
    destination: Annotated[str, typer.Argument(metavar="DESTINATION", help="The same. It is made if it is missing.")],
    user: Annotated[str | None, typer.Option(metavar="NAME", help="Only this user's. Default: everybody's.")] = None,
    account: Annotated[str | None, typer.Option(metavar="NAME", help="That user's account.")] = None,
    session: Annotated[str | None, typer.Option(metavar="ID", help="Only this one of that user's sessions.")] = None,
    as_json: common.AsJson = False,
) -> None:
    """Add every session of one store to another, and check it. Exits with 1 if one was not copied.

    It overwrites nothing, so after a crash, run it again.
    """
    from turnkeep import maintenance

    with common.progress("Copying") as bar:
        progress = bar if sys.stderr.isatty() else _progress_in_lines()
        report = maintenance.copy(sources, destination, progress, user=user, account=account, session_id=session)
    if as_json:
        common.print_json(report)
    else:
        _print_copy(report)
    raise typer.Exit(1 if report.not_copied else 0)


def _progress_in_lines() -> Callable[[int, int], None]:
    """For a log, where a bar cannot be drawn: a line for each hundredth of the work."""

    def tell(done: int, total: int) -> None:
        if 100 * done // total > 100 * (done - 1) // total:
            common.warn(f"{done:,} of {counted(total, 'session')}")

    return tell


def _print_copy(report: "Copy") -> None:
    for missed in report.not_copied:
        whose = f"session {missed.session_id!r} of user {missed.user!r} in account {missed.account!r}"
        what = whose if missed.session_id else "a session"
        say(common.one_line(f"Not copied: {what}, from {missed.source}: {missed.reason}."), fg="red")
    copied = f"{counted(report.sessions, 'session')}, {counted(report.messages, 'message')}"
    rest = f"Already there: {report.already_there:,}. Not copied: {len(report.not_copied):,}."
    say(f"Copied and checked {copied}, to {report.destination}. {rest}")


def doctor(
    fix: Annotated[bool, typer.Option("--fix", help="Mend what can be mended safely.")] = False,
    live: Annotated[bool, typer.Option("--live", help="Also make two small calls to the model.")] = False,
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
    as_json: common.AsJson = False,
) -> None:
    """Check every file of the store, and the summariser's settings. Exits with 1 if a problem remains."""
    from tempfile import TemporaryDirectory

    from turnkeep import maintenance

    settings = common.model_settings(locals())
    has_store = True
    with ExitStack() as stack:
        try:
            runtime = common.open_runtime(data, upgrade=fix, **settings)
        except common.NoStore as missing:
            if not live:
                raise
            has_store = False
            common.warn(f"Only the model is checked: {missing.message}.")
            runtime = common.open_runtime(stack.enter_context(TemporaryDirectory()), create=True, **settings)
        report = maintenance.doctor(stack.enter_context(runtime), fix=fix, live=live)
    if as_json:
        common.print_json(report)
    else:
        _print_report(report, fix, has_store)
    raise typer.Exit(0 if report.healthy else 1)


def _print_report(report: "Report", fix: bool, has_store: bool) -> None:
    for finding in report.findings:
        say(f"{finding.severity}: {common.one_line(finding.where)}", fg=_COLOURS.get(finding.severity), bold=True)
        lead = ""
        if finding.severity == "mended":
            lead = "Done: "
        elif finding.mendable:
            lead = "With --fix: "
        say(f"  {common.one_line(finding.what)}" + (f"\n  {lead}{finding.remedy}\n" if finding.remedy else "\n"))
    sizes = (
        counted(report.sessions, "session"),
        counted(report.messages, "message"),
        counted(report.archives, "archive"),
    )
    if has_store:
        say("Checked {}, {} and {}.".format(*sizes))
    problems = [finding for finding in report.findings if finding.severity == "problem"]
    mendable = sum(problem.mendable for problem in problems)
    if not problems:
        say("The store is healthy." if has_store else "No problem was found.", fg="green")
    else:
        offer = f" `turnkeep doctor --fix` can mend {mendable:,}." if mendable and not fix else ""
        say(f"{counted(len(problems), 'problem')}.{offer}", fg="red")


def erase(
    user: Annotated[str, typer.Argument(metavar="USER", help="The user to erase.")],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    account: common.Account = common.DEFAULT,
    data: common.Data = None,
    url: common.Url = None,
    as_json: common.AsJson = False,
) -> None:
    """Remove all that belongs to one user, for good."""
    with common.open_sessions(data, url, user, account) as runtime:
        whose = f"user {user!r} in account {account!r}"
        if not yes:
            sessions = len(runtime.sessions())
            typer.confirm(f"Erase {whose}, with {counted(sessions, 'session')}, for good?", abort=True, err=True)
        erased = runtime.erase_user(user)
    if as_json:
        common.print_json(erased)
    elif not erased.sessions:
        say(f"The store has no {whose}.")
    else:
        say(f"Erased {whose}, with {counted(erased.sessions, 'session')} and {counted(erased.messages, 'message')}.")


def gc(
    older_than: Annotated[
        str, typer.Option("--older-than", metavar="AGE", help="How long a session has not changed: 30d, 12h, 8w.")
    ],
    yes: Annotated[bool, typer.Option("--yes", "--confirm", "-y", help="Remove them, for good.")] = False,
    user: Annotated[str | None, typer.Option(metavar="NAME", help="Only this user's. Default: everybody's.")] = None,
    account: Annotated[str | None, typer.Option(metavar="NAME", help="Only in this account.")] = None,
    data: common.Data = None,
    as_json: common.AsJson = False,
) -> None:
    """List idle sessions, and with --yes remove them."""
    from turnkeep import maintenance

    with common.open_runtime(data, upgrade=yes) as runtime:
        found = maintenance.gc(runtime, older_than, confirm=yes, user=user, account=account)
    if as_json:
        common.print_json(found)
        return
    if found.sessions:
        rows = ((s.account, s.user, s.session_id, s.total_message_count, s.updated_at) for s in found.sessions)
        common.print_table(("Account", "User", "Session", "Messages", "Last change"), rows)
    what = f"{counted(len(found.sessions), 'session')} idle since {found.idle_since}"
    if yes:
        say(f"Removed {what}, and kept {found.kept:,}.")
    else:
        say(f"Would remove {what}, and keep {found.kept:,}. Nothing was changed; add --yes to do it.")


commands = [backup, copy, doctor, erase, gc]
