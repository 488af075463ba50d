"""Prints every benchmark as Markdown, or only those named: `python tests/benchmarks/table.py library servers`."""

import os
import platform
import subprocess
import sys
from importlib import import_module
from pathlib import Path

TITLES = {
    "library": "Library, against `SQLiteSession`",
    "agent_run": "A 300-Step agent, against LangGraph",
    "servers": "Daemon, against OpenViking 0.5.2",
    "postgres": "PostgreSQL, against `SQLAlchemySession` and `PostgresSaver`",
    "gateway": "Gateway, against litellm's proxy and OpenViking's",
    "scaling": "Against itself",
    "truth": "Survival, Stale and Binding",
    "evidence": "Evidence",
    "carry_over": "Carry-over recall",
    "prompt_cache": "Prompt cache",
    "editing": "Sync and edits",
    "features": "Edits, recall, listing and copy, on both stores",
    "search": "Search",
    "adapters": "Adapters",
    "interfaces": "Every other way in",
}


def show(name):
    sys.path.append(str(Path(__file__).resolve().parents[1]))
    rows = import_module(name).run()
    print(f"\n### {TITLES[name]}\n")
    if not rows:
        print("Skipped: its peer or its data is not on this machine.")
        return
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in (rows[0], ["-" * width for width in widths], *rows[1:]):
        print("|", " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)), "|")


if __name__ == "__main__":
    os.environ.update(OPENAI_AGENTS_DISABLE_TRACING="1", LANGSMITH_TRACING="false", LITELLM_LOCAL_MODEL_COST_MAP="True")
    names = sys.argv[1:] or list(TITLES)
    if len(names) == 1:
        show(names[0])
    else:
        print(f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}", flush=True)
        # A process each, so that one's heap and threads cannot slow the next.
        sys.exit(max(subprocess.call([sys.executable, __file__, name]) for name in names))
