"""schemathesis makes requests from /openapi.json, and holds the replies to it."""

import os

import pytest
import schemathesis
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from schemathesis import checks
from schemathesis.generation import GenerationMode

from support.daemon import Daemon, result, session_path
from turnkeep.server.openapi import document

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "6"))
DOCUMENT = document()
OPERATIONS = [(method.upper(), path) for path, methods in DOCUMENT["paths"].items() for method in methods]


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("fuzzed")) as daemon:
        yield daemon


@pytest.fixture(scope="module")
def schema(daemon):
    checks.load_all_checks()
    return schemathesis.openapi.from_url(f"{daemon.url}/openapi.json")


def real_ids(http, session_id):
    path = session_path(session_id)
    output = {"type": "tool", "tool_id": "c", "tool_name": "bash", "tool_output": "0 line\n" * 3000}
    messages = [{"role": "user", "content": "0"}, {"role": "assistant", "parts": [output]}] * 2
    result(http.post(f"{path}/messages/batch", json={"messages": messages}))
    return {
        "session_id": session_id,
        "archive_id": "archive_001",
        "task_id": result(http.post(f"{path}/commit", json={"keep_recent_count": 2}))["task_id"],
        "tool_result_id": result(http.get(f"{path}/tool-results"))["tool_results"][0]["tool_result_id"],
    }


def test_the_document_is_valid_and_names_each_operation_once(daemon, schema):
    schema.validate()
    assert daemon.http.get("/openapi.json").json() == DOCUMENT
    assert len({DOCUMENT["paths"][path][method.lower()]["operationId"] for method, path in OPERATIONS}) == len(
        OPERATIONS
    )


@pytest.mark.parametrize(("method", "route"), OPERATIONS)
def test_no_request_gets_a_500_or_a_reply_that_the_document_does_not_describe(
    daemon, schema, session_id, method, route
):
    ids, operation = real_ids(daemon.http, session_id), schema[route][method]
    described = DOCUMENT["paths"][route][method.lower()]
    modes = GenerationMode if described.get("requestBody") or described.get("parameters") else [GenerationMode.POSITIVE]
    held_to = [
        "not_a_server_error",
        "status_code_conformance",
        "content_type_conformance",
        "response_schema_conformance",
    ]

    @settings(max_examples=EXAMPLES)
    @given(st.one_of(operation.as_strategy(generation_mode=mode) for mode in modes), st.integers(0, 3))
    def run(case, made_up):
        assume(len(ascii(case.query)) < 5000)  # the HTTP parser itself refuses a URL of 64 KiB
        if made_up != 3:  # made-up ids would seldom get past a 404
            case.path_parameters = {name: ids.get(name, value) for name, value in (case.path_parameters or {}).items()}
        case.call_and_validate(checks=checks.CHECKS.get_by_names(held_to))

    run()
