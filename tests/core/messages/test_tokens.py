import base64
import hashlib

from turnkeep.core.messages import tokens

# What tiktoken expects of o200k_base.tiktoken when it downloads that file.
PUBLISHED_SHA256 = "446a9538cb6c348e3516120d7c08b09f57c36495e2acfffe59a5bf8b0cfb1a2d"


def test_the_shipped_vocabulary_is_the_published_one():
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens.vocabulary()))
    assert hashlib.sha256(b"".join(lines)).hexdigest() == PUBLISHED_SHA256
