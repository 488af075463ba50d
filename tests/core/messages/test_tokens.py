import base64
import hashlib
import itertools

import pytest

from turnkeep.core.messages import tokens

# What tiktoken expects of o200k_base.tiktoken when it downloads that file.
PUBLISHED_SHA256 = "446a9538cb6c348e3516120d7c08b09f57c36495e2acfffe59a5bf8b0cfb1a2d"


def test_the_shipped_vocabulary_is_the_published_one():
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens.vocabulary()))
    assert hashlib.sha256(b"".join(lines)).hexdigest() == PUBLISHED_SHA256


@pytest.mark.parametrize(
    "text",
    [
        "",
        "Internationalisation isn't DONE: see src/pkg_7/mod.py, ORD-1234567.\r\n\r\n\tNext",
        "请把我的航班改到周五上午 🧑‍🚀 Привет مرحبا",
        "half \ud83d and paired \ud83d\ude00",
        " " * 300 + "=" * 300 + "a" * 300,
    ],
)
def test_the_first_count_of_a_process_is_that_of_the_whole_encoder(text, monkeypatch):
    tokens.load()
    whole = tokens._encode(text)
    monkeypatch.setattr(tokens, "_early_counts", itertools.count())
    monkeypatch.setattr(tokens, "load", lambda: pytest.fail("the whole encoder was asked for"))
    assert tokens._encode_before_loading(text) == whole
