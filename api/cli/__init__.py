"""The `turnkeep` command. Each module here that has a list named `commands` adds those functions to it.

Those modules import the engine only inside their functions, so that `turnkeep --help` is quick.
"""

import io
import os
import pkgutil
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand

from turnkeep import __version__
from turnkeep.cli.common import one_line, warn
from turnkeep.core.errors import TurnkeepError

_SERVER_PACKAGES = ("httptools", "mcp", "mcp_types", "prometheus_client", "starlette", "uvicorn", "uvloop")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"turnkeep {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """The conversation store for LLM agents that never loses a message."""


class _Command(TyperCommand):
    """It refuses extra arguments itself, since typer would quote a URL with its password."""

    allow_extra_args = True

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        extra = super().parse_args(ctx, args)
        if any("://" in argument for argument in extra):
            ctx.fail("Got a URL as an extra argument. Name a store with --data, or a daemon with --url.")
        if extra:
            ctx.fail(f"Got unexpected extra argument(s) ({one_line(' '.join(extra))})")
        return extra


def application() -> typer.Typer:
    """A function `import_` becomes the command `import`, and `two_words` becomes `two-words`."""
    app = typer.Typer(
        callback=_root,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,  # they would print local variables, and so messages and keys
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    modules = (import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__))
    for command in sorted((c for module in modules for c in getattr(module, "commands", ())), key=lambda c: c.__name__):
        app.command(command.__name__.strip("_").replace("_", "-"), cls=_Command)(command)
    return app


def main(args: Sequence[str] | None = None) -> None:
    sys.stdout = sys.stdout or open(os.devnull, "w")  # noqa: SIM115  (it is None if closed before the start)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        try:
            application()(args=args, prog_name="turnkeep")
        finally:
            sys.stdout.flush()
    except TurnkeepError as error:
        _fail(error.message)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in _SERVER_PACKAGES:
            raise
        _fail(f"this command needs the package {error.name}; install turnkeep[server], as with pip install '.[server]'")
    except OSError as error:
        # Python flushes once more on its way out, and would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            sys.exit(1)
        _fail(f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error))


def _fail(message: str) -> NoReturn:
    warn(f"error: {one_line(message)}")
    sys.exit(1)
