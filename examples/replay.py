"""Replays a transcript as an agent would have lived it, and shows what the model gets at the end.

python examples/replay.py [FILE] [--token-budget N]

It works in a temporary store with the built-in summariser, so it needs no key and no network.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from rich.console import Console
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from turnkeep import Context, Runtime, Session, TurnkeepError
from turnkeep.cli.common import counted, one_line, printable
from turnkeep.cli.showing import role_and_text
from turnkeep.transcripts import Transcript, read_transcript

ROWS = 8
BAR_CELLS = 40
OVERVIEW_LINES = 40

console = Console(markup=False, highlight=False, emoji=False, width=min(Console().width, 110))


def replay(session: Session, transcript: Transcript) -> int:
    """Appends each message, and reads the context after it. Returns the tokens of the largest."""
    largest = 0
    for message, id in zip(transcript.messages, transcript.ids, strict=True):
        session.append(message, ids=[id])
        largest = max(largest, session.context().estimated_tokens)
    session.wait(timeout=600)
    return largest


def heading(text: str) -> None:
    console.print(f"\n{text}", style="bold")


def print_rows(headings: list[str], rows: list[list[str]]) -> None:
    if len(rows) > ROWS + 1:
        rows = [*rows[: ROWS // 2], [f"({len(rows) - ROWS:,} more)"], *rows[-ROWS // 2 :]]
    table = Table(*headings, box=None, header_style="dim", padding=(0, 0, 0, 2))
    for row in rows:
        table.add_row(*row)
    console.print(table)


def show_archives(session: Session) -> None:
    archives = session.archives()
    if not archives:
        heading("No archive was needed at this budget")
    else:
        heading(f"{counted(len(archives), 'archive')}, made as the conversation grew")
        rows = [[a.archive_id, f"{a.first_seq}-{a.last_seq}", f"{a.tokens:,}", a.state] for a in archives]
        print_rows(["archive", "messages", "tokens", "state"], rows)
    for result in session.tool_results(limit=3):
        console.print(f"  Stored aside: {result.original_chars:,} characters from {one_line(result.tool_name)}")


def show_overview(context: Context) -> None:
    lines = [line for line in printable(context.latest_archive_overview).splitlines() if line.strip()]
    if not lines:
        return
    if len(lines) > OVERVIEW_LINES:
        lines[OVERVIEW_LINES // 2 : -OVERVIEW_LINES // 2] = [f"({len(lines) - OVERVIEW_LINES} more lines)"]
    heading("The overview that stands in for them")
    text = Text("\n").join(Text(line, "bold cyan" if line.startswith("#") else "") for line in lines)
    text.no_wrap, text.overflow = True, "ellipsis"
    console.print(Panel(text, border_style="dim"))


def show_context(context: Context, session: Session, token_budget: int) -> None:
    heading(f"The context: {counted(len(context.messages), 'message')}, ready to send")
    rows = []
    for message in context.messages:
        role, text = role_and_text(message, session.format)
        line = Text(one_line(" ".join(text[:1000].split())))
        line.truncate(max(20, console.width - 16), overflow="ellipsis")
        rows.append([role, line.plain])
    print_rows(["role", "begins"], rows)
    filled = round(BAR_CELLS * context.estimated_tokens / token_budget)
    bar = Text.assemble("\n  ", ("█" * filled, "green"), ("░" * (BAR_CELLS - filled), "dim"))
    console.print(bar, f" {context.estimated_tokens:,} of {token_budget:,} tokens")


def main() -> None:
    parser = argparse.ArgumentParser(description="Replay a transcript in a temporary store.")
    parser.add_argument("file", nargs="?", type=Path, default=Path(__file__).with_name("transcript.json"))
    parser.add_argument("--token-budget", type=int, default=4000)
    arguments = parser.parse_args()
    sys.stdout.reconfigure(errors="replace")
    os.environ.pop("TURNKEEP_MODEL", None)

    transcript = read_transcript(arguments.file)
    with tempfile.TemporaryDirectory() as folder, Runtime(folder) as runtime:
        session = runtime.session("replay", format=transcript.format, token_budget=arguments.token_budget)
        console.print(f"Replaying {counted(len(transcript.messages), 'message')} from {one_line(arguments.file.name)}")
        largest = replay(session, transcript)
        context = session.context()
        show_archives(session)
        show_overview(context)
        show_context(context, session, arguments.token_budget)
        console.print(f"  The largest context on the way took {max(largest, context.estimated_tokens):,} tokens.")
        kept = [id for page in session.pages() for id in page.message_ids]
    if kept != transcript.ids:
        sys.exit(f"error: the history holds {len(kept):,} of {len(transcript.ids):,} messages")
    console.print(f"  The history still holds all {counted(len(kept), 'message')}, in order.")


if __name__ == "__main__":
    try:
        main()
    except TurnkeepError as error:
        sys.exit(f"error: {one_line(error.message)}")
