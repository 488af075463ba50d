"""The summariser's call to each provider, by what litellm sends to a loopback server and makes of its responses."""

import json
import socket
import time
from email.utils import formatdate

import pytest

from support.fake_vendors import MODELS, FakeVendors
from support.summaries import job, user
from turnkeep import InvalidArgument
from turnkeep.core.summary.contract import SummaryFailed
from turnkeep.core.summary.llm import ModelSummariser

WORK = job(user("Please keep order A20931."))
LONG_WORK = job(user(" ".join(f"item{n}" for n in range(1000))))
LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens", "num_predict")

each_provider = pytest.mark.parametrize("provider", MODELS)


@pytest.fixture
def vendors(monkeypatch):
    with FakeVendors() as vendors:
        monkeypatch.setenv("OLLAMA_API_BASE", vendors.url)  # where litellm asks about a model, whatever the call's URL
        yield vendors


def summariser(vendors, provider, **settings):
    return ModelSummariser(MODELS.get(provider, provider), url=vendors.url, key="the-key", **settings)


def failure_of(asking, work=WORK):
    with pytest.raises(SummaryFailed) as failure:
        asking.summarise(work)
    assert failure.value.__context__ is None
    return failure.value


def has_schema(body):
    return "maxItems" in json.dumps(body)  # for a Gemini model that it does not know, litellm puts it in the prompt


def limits_in(body):
    flat = body | body.get("options", {}) | body.get("generationConfig", {})
    return {name: flat[name] for name in LIMITS if flat.get(name)}


@each_provider
def test_one_request_carries_the_messages_and_the_schema_and_no_small_limit(vendors, provider):
    assert "The vendor answered." in summariser(vendors, provider).summarise(WORK).overview
    [body] = vendors.bodies
    assert "A20931" in json.dumps(body) and has_schema(body)
    if provider == "anthropic":  # which requires one
        assert body["max_tokens"] >= 4096
    else:
        assert limits_in(body) == {}


def test_a_listed_reasoning_model_gets_its_limit_under_the_name_that_it_takes(vendors):
    summariser(vendors, "azure/o3").summarise(WORK)
    assert limits_in(vendors.bodies[0]) == {"max_completion_tokens": 16_384}


@pytest.mark.parametrize("provider", ["ollama", "ollama_chat"])
@pytest.mark.parametrize(
    ("settings", "window"), [({}, 8192), ({"window": 32_000}, 32_000), ({"options": {"num_ctx": 4096}}, 4096)]
)
def test_ollama_is_told_the_window_that_prompts_are_fitted_to(vendors, provider, settings, window):
    asking = summariser(vendors, provider, **settings)
    asking.summarise(WORK)
    assert vendors.bodies[0]["options"]["num_ctx"] == window
    assert asking.input_tokens() == ModelSummariser("x", window=window).input_tokens()


@each_provider
def test_an_answer_to_a_prompt_that_was_cut_is_distrusted(vendors, provider):
    asking = summariser(vendors, provider)
    asking.summarise(LONG_WORK)
    vendors.reads = 1024
    failure = failure_of(asking, LONG_WORK)
    assert failure.kind == "rejected" and "read only 1,024 of" in failure.cause


def test_a_server_that_counts_nothing_is_not_distrusted(vendors):
    vendors.reads = 0
    assert summariser(vendors, "vllm").summarise(LONG_WORK).overview


def test_options_reach_the_provider_and_replace_turnkeeps_own(vendors):
    options = {"max_completion_tokens": 900, "temperature": 0.25, "extra_body": {"top_k": 7}, "response_format": None}
    summariser(vendors, "openai/gpt-4o", options=options).summarise(WORK)
    [body] = vendors.bodies
    assert (limits_in(body), body["temperature"], body["top_k"]) == ({"max_completion_tokens": 900}, 0.25, 7)
    assert not has_schema(body)
    with pytest.raises(InvalidArgument, match="'stream'"):
        summariser(vendors, "openai", options={"stream": True})


def openai(message, code=None, type="invalid_request_error"):
    return {"error": {"message": message, "type": type, "param": None, "code": code}}


def anthropic(message, type="invalid_request_error"):
    return {"type": "error", "error": {"type": type, "message": message}}


def coded(code, message, **rest):
    return {"error": {"code": code, "message": message, **rest}}


# Worded as in the providers' documentation and their users' reports, less links and account names.
TOO_LARGE = (
    "Request too large for gpt-4o in organization org-x on tokens per min (TPM): Limit 30000, Requested 36278. "
    "The input or output tokens must be reduced in order to run successfully."
)
NO_QUOTA = "You exceeded your current quota, please check your plan and billing details."
AZURE_RATE = (
    "Requests to the ChatCompletions_Create Operation under Azure OpenAI API version 2024-08-01-preview have exceeded "
    "token rate limit of your current OpenAI S0 pricing tier. Please retry after 86400 seconds."
)
AZURE_FILTER = "The response was filtered due to the prompt triggering Azure OpenAI's content management policy."
USAGE_LIMIT = "You have reached your specified API usage limits. You will regain access on 2025-07-01 at 00:00 UTC."
GEMINI_LONG = "The input token count (1091639) exceeds the maximum number of tokens allowed (1048576)."
GEMINI_DELAY = [{"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "17s"}]
VLLM_LONG = (
    "This model's maximum context length is 6048 tokens. However, you requested 6616 tokens (568 in the messages, "
    "6048 in the completion). Please reduce the length of the messages or completion."
)
NO_CREDITS = (
    "This request requires more credits, or fewer max_tokens. You requested up to 65536 tokens, but can only afford "
    "10114."
)
NO_MAX_TOKENS = (
    "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."
)
ERRORS = [
    ("openai", 429, openai(TOO_LARGE, "rate_limit_exceeded", "tokens"), "rejected", "larger than"),
    ("openai", 413, openai(TOO_LARGE, "rate_limit_exceeded", "tokens"), "rejected", "larger than"),
    ("openai", 429, openai(NO_QUOTA, "insufficient_quota", "insufficient_quota"), "outage", "out of credit"),
    ("openai", 401, openai("Incorrect API key provided: the-key.", "invalid_api_key"), "outage", "check its key"),
    ("openai", 404, openai("The model `x` does not exist", "model_not_found"), "outage", "check its name"),
    ("azure", 429, coded("429", AZURE_RATE), "outage", "rate limit"),
    ("azure", 400, coded("content_filter", AZURE_FILTER), "rejected", "filter"),
    ("azure", 404, coded("DeploymentNotFound", "The API deployment does not exist."), "outage", "check its name"),
    ("anthropic", 400, anthropic(USAGE_LIMIT), "outage", "usage limit"),
    ("anthropic", 400, anthropic("Your credit balance is too low to access the Anthropic API."), "outage", "credit"),
    ("anthropic", 400, anthropic("prompt is too long: 200076 tokens > 200000 maximum"), "rejected", "too long"),
    ("anthropic", 529, anthropic("Overloaded", "overloaded_error"), "outage", "provider failed"),
    ("gemini", 400, coded(400, GEMINI_LONG, status="INVALID_ARGUMENT"), "rejected", "too long"),
    ("gemini", 400, coded(400, "API key not valid. Please pass a valid API key."), "outage", "check its key"),
    ("gemini", 429, coded(429, NO_QUOTA, status="RESOURCE_EXHAUSTED"), "outage", "rate limit"),
    ("ollama", 404, {"error": 'model "qwen3" not found, try pulling it first'}, "outage", "check its name"),
    ("ollama_chat", 404, {"error": 'model "qwen3" not found, try pulling it first'}, "outage", "check its name"),
    ("vllm", 400, {"object": "error", "message": VLLM_LONG, "code": 400}, "rejected", "too long"),
    ("vllm", 500, coded(500, "The upstream server took too long to respond."), "outage", "provider failed"),
    ("openrouter", 400, coded(400, "deepseek/coder is not a valid model ID"), "outage", "check its name"),
    ("openrouter", 402, coded(402, NO_CREDITS), "outage", "out of credit"),
]


@pytest.mark.parametrize(("provider", "status", "body", "kind", "cause"), ERRORS)
def test_a_real_error_has_its_class_and_a_cause_in_turnkeeps_words(vendors, provider, status, body, kind, cause):
    vendors.errors = [(status, body, {})]
    failure = failure_of(summariser(vendors, provider))
    assert (failure.kind, len(vendors.bodies)) == (kind, 1)
    assert cause in failure.cause and failure.cause.endswith(f"({status})") and "the-key" not in failure.cause


@each_provider
def test_an_unexplained_400_is_tried_once_without_the_schema(vendors, provider):
    refusal = (400, coded(400, "Request contains an invalid argument."), {})
    asking = summariser(vendors, provider)
    vendors.errors = [refusal]
    assert asking.summarise(WORK).overview
    vendors.errors = [refusal] * 3
    assert failure_of(asking).kind == "rejected"
    assert [has_schema(body) for body in vendors.bodies] == [True, False, True, False]


def test_a_deployment_that_refuses_the_limit_is_asked_without_from_then_on(vendors):
    asking = summariser(vendors, "azure/gpt-4o")
    vendors.errors = [(400, openai(NO_MAX_TOKENS, "unsupported_parameter"), {})]
    asking.summarise(WORK)
    asking.summarise(WORK)
    assert [bool(limits_in(body)) for body in vendors.bodies] == [True, False, False]


@each_provider
def test_retry_after_is_read(vendors, provider):
    vendors.errors = [(429, coded(429, "Slow down."), {"Retry-After": "3600"})]
    assert failure_of(summariser(vendors, provider)).retry_after == 3600


def test_retry_after_is_read_in_each_of_its_forms(vendors):
    def read(provider, body, headers):
        vendors.errors = [(429, body, headers)]
        return failure_of(summariser(vendors, provider)).retry_after

    assert 500 < read("openai", openai("Wait."), {"Retry-After": formatdate(time.time() + 600, usegmt=True)}) <= 600
    assert read("openai", openai("Wait."), {"retry-after-ms": "1500"}) == 1.5
    assert read("openai", openai("Wait."), {"Retry-After": "soon"}) == 0
    assert read("gemini", coded(429, NO_QUOTA, details=GEMINI_DELAY), {}) == 17


@each_provider
def test_when_nothing_answers_no_status_is_made_up(vendors, provider):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        failure = failure_of(ModelSummariser(MODELS[provider], url=url, key="the-key"))
    assert (failure.kind, failure.cause) == ("outage", "nothing answered at the model's address; check its URL")
