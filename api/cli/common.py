"""What the commands share: options, opening the store, and printing. Nothing heavy is imported at the top."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

from turnkeep.core.errors import InvalidArgument, NotFound
from turnkeep.core.formats import FormatName as FormatName

if TYPE_CHECKING:
    from rich.console import Console

    from turnkeep.core.results import Gap
    from turnkeep.runtime import Runtime, Sessions

DEFAULT = "default"

Data = Annotated[
    str | None,
    typer.Option(
        "--data",
        metavar="STORE",
        help="A folder, or a postgresql:// URL. Default: TURNKEEP_DATA, else your data directory.",
    ),
]
Url = Annotated[
    str | None,
    typer.Option("--url", metavar="URL", help="Use this daemon instead of --data. Its key is TURNKEEP_API_KEY."),
]
User = Annotated[str, typer.Option("--user", metavar="NAME", help="Whose sessions.")]
Account = Annotated[str, typer.Option("--account", metavar="NAME", help="The account that the user belongs to.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]
SessionId = Annotated[str, typer.Argument(metavar="ID", help="The session's id.")]

Model = Annotated[
    str | None,
    typer.Option("--model", metavar="NAME", help="A litellm model that summarises. Default: TURNKEEP_MODEL, or none."),
]
ModelUrl = Annotated[str | None, typer.Option("--model-url", metavar="URL", help="Where that model is served.")]
ModelKey = Annotated[
    str | None,
    typer.Option("--model-key", metavar="KEY", help="Its key. TURNKEEP_MODEL_KEY keeps it out of the process list."),
]
ModelWindow = Annotated[int | None, typer.Option("--model-window", metavar="TOKENS", help="Its context window.")]
ModelOptions = Annotated[
    str | None, typer.Option("--model-options", metavar="JSON", help="More arguments for litellm, as an object.")
]
FallbackModel = Annotated[
    str | None, typer.Option("--fallback-model", metavar="NAME", help="A model to ask when the first one fails.")
]
FallbackModelWindow = Annotated[
    int | None, typer.Option("--fallback-model-window", metavar="TOKENS", help="Its context window.")
]
FallbackModelOptions = Annotated[
    str | None,
    typer.Option("--fallback-model-options", metavar="JSON", help="Its arguments for litellm, such as api_base."),
]
ExtractionTokenBudget = Annotated[
    int | None, typer.Option("--extraction-token-budget", metavar="TOKENS", help="The most that one archive holds.")
]
EmbeddingModel = Annotated[
    str | None, typer.Option("--embedding-model", metavar="NAME", help='Search by meaning too: "local", or litellm\'s.')
]

_MODEL_SETTINGS = (
    "model",
    "model_url",
    "model_key",
    "model_window",
    "model_options",
    "fallback_model",
    "fallback_model_window",
    "fallback_model_options",
    "extraction_token_budget",
)


# What a terminal would obey or reorder text by, and what UTF-8 cannot hold. Tabs and line feeds are left.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class NoStore(NotFound):
    """The place that a command was pointed at holds no store."""


def model_settings(arguments: dict[str, Any]) -> dict[str, Any]:
    """Those of a command's arguments that choose the summariser."""
    return {name: arguments[name] for name in _MODEL_SETTINGS}


def store_location(data: str | None) -> str:
    """It may hold a password."""
    from turnkeep.settings import Settings

    return Settings.of(data=data).location


def open_runtime(
    data: str | None,
    *,
    create: bool = False,
    summarise: bool = False,
    user: str = DEFAULT,
    account: str = DEFAULT,
    **settings: Any,
) -> "Runtime":
    """The store at `data`, for a command. `settings` are those of Runtime.

    By default it makes no new store, and leaves Phase 2 to others.
    """
    from turnkeep.core.store.opening import store_at
    from turnkeep.runtime import Runtime

    location = store_location(data)
    with closing(store_at(location)) as store:
        if not create and not store.exists():
            advice = "name one with --data, or start one with `turnkeep import`"
            raise NoStore(f"there is no store in {store.location}; {advice}")
    runtime = Runtime(location, summarise=summarise, **settings)
    runtime.user, runtime.account = user, account
    return runtime


def open_sessions(
    data: str | None,
    url: str | None,
    user: str,
    account: str,
    *,
    create: bool = False,
    summarise: bool = False,
    lasting: bool = False,
    **settings: Any,
) -> "Sessions":
    """The daemon at `url`, or else what `open_runtime` gives.

    Only a `lasting` command takes up the work of sessions that it was not asked about, or waits long for a daemon.
    """
    if url is None:
        return open_runtime(
            data, create=create, summarise=summarise, adopt=lasting, user=user, account=account, **settings
        )
    for name, value in {"data": data, **settings}.items():
        if value is not None:
            raise InvalidArgument(f"--{name.replace('_', '-')} is the daemon's to set; pass it or --url, not both")
    from turnkeep.client import RETRY_SECONDS, connect

    return connect(url, user=user, account=account, retry_seconds=RETRY_SECONDS if lasting else 2)


def printable(text: object) -> str:
    """`text` with each control character spelled out, so that a terminal shows it and does not obey it."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text).replace("\r\n", "\n"))


def one_line(text: object) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def json_text(value: Any, indent: int | None = None) -> str:
    """`value` as JSON that is safe to print. Results become what their HTTP route gives."""
    text = json.dumps(value, ensure_ascii=False, indent=indent, default=lambda reply: reply.wire())
    if (sys.stdout.encoding or "").lower() != "utf-8":
        return json.dumps(json.loads(text), indent=indent)
    return _UNPRINTABLE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def print_json(value: Any) -> None:
    print(json_text(value, indent=2))


def print_report(report: Any, as_json: bool) -> None:
    """Prints a result as JSON, or else as its `lines()` for people."""
    if as_json:
        print_json(report)
    else:
        say("\n".join(map(one_line, report.lines())))


def say(text: object = "", **style: Any) -> None:
    """Prints text as text. `style` is that of `typer.style`, and shows only on a terminal."""
    typer.secho(printable(text), **style)


def warn(text: object) -> None:
    print(printable(text), file=sys.stderr)


def warn_of_gaps(gaps: Iterable["Gap"]) -> None:
    for gap in gaps:
        lost = "" if gap.first_seq is None else f" (messages {gap.first_seq} to {gap.last_seq})"
        warn(one_line(f"warning: {gap.where}: {gap.cause}{lost}; see `turnkeep doctor`"))


def console(*, stderr: bool = False) -> "Console":
    """A rich Console that takes no string for markup. Pass users' text through `printable` first."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """One line a row, never cut or wrapped, so that an id can be copied. Whole numbers go to the right."""
    from rich.cells import cell_len

    table = list(rows)
    numeric = [any(type(row[column]) is int for row in table) for column in range(len(headings))]
    lines = [list(headings)]
    lines += (
        [f"{cell:,}" if type(cell) is int else one_line("" if cell is None else cell) for cell in row] for row in table
    )
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for number, line in enumerate(lines):
        pads = (" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True))
        cells = (pad + cell if right else cell + pad for cell, pad, right in zip(line, pads, numeric, strict=True))
        say("  ".join(cells).rstrip(), bold=number == 0 or None)


@contextmanager
def progress(label: str, total: int | None = None) -> Iterator[Callable[[int, int | None], None]]:
    """A bar on stderr, if that is a terminal. Call what it gives with how many are done, and of how many."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich import progress as bars

    columns = (bars.TextColumn(one_line(label).replace("{", "{{").replace("}", "}}"), markup=False), bars.BarColumn())
    with bars.Progress(*columns, bars.MofNCompleteColumn(), console=console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=total)
        yield lambda done, total: bar.update(task, completed=done, total=total)
