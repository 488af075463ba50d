"""Marks text as data, so that it cannot pass for the user's words or for instructions."""

import re

# Only the bracket is swapped, for a sign that costs no more tokens.
_TAG = re.compile(r"[<＜](?=[\s/\\]{0,8}(?:generated[-_ ]?record|tool[-_ ]?output|transcript))", re.IGNORECASE)


def fenced(tag: str, label: str, text: str) -> str:
    """`text` under `label`, between tags that nothing in `text` can open or close.

    `tag` is `generated-record`, `tool-output` or `transcript`.
    """
    return f"<{tag}>\n{label}\n{_TAG.sub('(', text)}\n</{tag}>"
