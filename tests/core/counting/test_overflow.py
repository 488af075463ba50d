"""Providers' refusals, in the words of their documents and of users' reports."""

import json

import pytest

from turnkeep.core.counting.overflow import overflow_of

MAXIMUM = "This model's maximum context length is "
REFUSALS = [
    (400, MAXIMUM + "8192 tokens. However, your messages resulted in 24000 tokens.", (24000, 8192, None)),
    (
        400,
        MAXIMUM + "4097 tokens. However, you requested 5000 tokens (4000 in the messages, 1000 in the completion).",
        (4000, 4097, 1000),
    ),
    (
        400,
        "Input tokens exceed the configured limit of 272000 tokens. Your messages resulted in 297006 tokens.",
        (297006, 272000, None),
    ),
    (400, "Your input exceeds the context window of this model. Please adjust your input.", (None, None, None)),
    (429, "Request too large for gpt-4o on tokens per min (TPM): Limit 30000, Requested 41000.", (41000, 30000, None)),
    (400, "prompt is too long: 213462 tokens > 200000 maximum", (213462, 200000, None)),
    (400, "input length and `max_tokens` exceed context limit: 188240 + 21333 > 200000", (188240, 200000, 21333)),
    (413, "Request exceeds the maximum allowed number of bytes.", (None, None, None)),
    (
        400,
        "The input token count (1196265) exceeds the maximum number of tokens allowed (1048575).",
        (1196265, 1048575, None),
    ),
    (400, "Input is too long for requested model.", (None, None, None)),
    (
        400,
        "'max_tokens' or 'max_completion_tokens' is too large: 8192. "
        + MAXIMUM
        + "65536 tokens and your request has 57879 input tokens",
        (57879, 65536, 8192),
    ),
    (
        400,
        "This endpoint's maximum context length is 131072 tokens. However, you requested about 140000 tokens "
        "(129000 of text input, 1000 of tool input, 10000 in the output).",
        (130000, 131072, 10000),
    ),
    (
        400,
        "This model's maximum prompt length is 131072 but the request contains 537812 tokens.",
        (537812, 131072, None),
    ),
    (400, "Prompt contains 40000 tokens, too large for model with 32768 maximum context length", (40000, 32768, None)),
    (
        400,
        "request (9000 tokens) exceeds the available context size (8192 tokens), try increasing it",
        (9000, 8192, None),
    ),
    (400, "Input length 131393 exceeds the maximum allowed input length of 131040 tokens.", (131393, 131040, None)),
    (400, "Input length (265330) exceeds model's maximum context length (262144).", (265330, 262144, None)),
    (400, "Prompt has 256468 tokens, but the configured context size is 256000 tokens", (256468, 256000, None)),
    (400, "Prompt exceeds max length", (None, None, None)),
    (400, "invalid params, context window exceeds limit", (None, None, None)),
    (400, "The number of tokens to keep is greater than the context length", (None, None, None)),
    (400, "Invalid 'messages': array too long. Expected an array with maximum length 2048.", (None, None, None)),
]


@pytest.mark.parametrize(("status", "message", "figures"), REFUSALS)
def test_a_refusal_gives_its_figures_as_a_body_or_behind_an_exception(status, message, figures):
    body = {"error": {"message": message}}
    assert overflow_of(body, status) == figures
    assert overflow_of(json.dumps(body).replace(">", "\\u003e").encode(), status) == figures
    wrapper = RuntimeError("the model failed")
    wrapper.__cause__ = ValueError(message)
    assert overflow_of(wrapper, status) == figures


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (429, "Rate limit reached on tokens per min (TPM): Limit 30000, Used 29000, Requested 2000."),
        (429, "Too many tokens, please wait before trying again."),
        (400, "max_tokens: 100000 > 64000, which is the maximum allowed number of output tokens"),
        (400, "Invalid 'tools[0].function.name': string too long."),
        (400, "Invalid 'tools': array too long. Expected an array with maximum length 128."),
        (401, "Incorrect API key provided."),
        (500, "1," * 100_000),
    ],
    ids=range(7),
)
def test_other_errors_are_not_taken_for_one(status, message):
    assert overflow_of(message, status) is None
