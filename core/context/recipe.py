"""What it takes to make a context again, long after it was read, and to know that it is the same.

A context is a pure function of what is stored (see window.py), and most of that never changes. A Recipe names the rest,
as it was at the read. It travels in the context's receipt, and is stored with the reply.

Some things do change: messages are edited, summaries are made again, reasoning is dropped. So a Recipe also holds a
checksum of all that was rendered, and a context that is made again counts only if its checksum is that one.
"""

from typing import NamedTuple


class Recipe(NamedTuple):
    format: str
    budget: int  # the host's figure
    limit: int  # and what that came to in turnkeep's tokens
    tool_tokens: int
    origin: str  # the prefix that rendering began with: see formats/earlier.py
    archives: int  # how many there were
    settled: int  # and how many of them Phase 2 had finished with
    first_recall: int  # the seq of the oldest query whose recall was in force, or 0 if none was shown
    checksum: int
    missing_tools: int = 0  # those that the gateway then took out of the notices: see notices.py

    def __str__(self) -> str:
        return ".".join(map(str, self))

    @classmethod
    def parse(cls, text: str) -> "Recipe | None":
        """None if it is not one. A host can pass any text in a receipt."""
        try:
            format, budget, limit, tools, origin, archives, settled, first_recall, checksum, missing = text.split(".")
            numbers = (int(archives), int(settled), int(first_recall), int(checksum), int(missing))
            return cls(format, int(budget), int(limit), int(tools), origin, *numbers)
        except ValueError:
            return None
