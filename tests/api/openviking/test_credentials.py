"""The files that a model may read or grep show no credential that a search would mask."""

import json

from support.daemon import Daemon, result
from support.summaries import step, user
from turnkeep import Runtime

KEY = "ghp_" + "a1B2" * 9
SECRETS = (KEY, "hunter2222", "98765432", "s3cr3tpw")


def test_no_file_shows_one_and_the_lines_stay_json(data):
    arguments = {"password": "hunter2222", "nested": {"passcode": 98765432}, "max_tokens": 1000}
    output = "DATABASE=postgresql://app:s3cr3tpw@db/shop\n" + "ok\n" * 9000
    messages = user(f"Use {KEY} for the heron.") + step("login", arguments, output)
    with Runtime(data) as runtime:
        session = runtime.session("s")
        session.append(messages)
        session.commit().wait()
        session.append(messages)

    with Daemon(data) as daemon:

        def grep(pattern):
            return result(daemon.http.post("/api/v1/search/grep", json={"uri": "viking://~", "pattern": pattern}))

        assert (grep("|".join(SECRETS))["count"], grep("heron")["count"]) == (0, 2)
        entries = result(daemon.http.get("/api/v1/fs/ls", params={"uri": "viking://~/sessions", "recursive": True}))
        files = [entry["uri"] for entry in entries if not entry["isDir"]]
        assert len(files) == 4
        for uri in files:
            for route in ("read", "abstract", "overview"):
                text = result(daemon.http.get(f"/api/v1/content/{route}", params={"uri": uri}))
                assert not [secret for secret in SECRETS if secret in text]
            if uri.endswith(".jsonl"):
                lines = [json.loads(line) for line in text.splitlines()]
                masked = {"password": "[masked]", "nested": {"passcode": "[masked]"}, "max_tokens": 1000}
                assert lines[1]["parts"][-1]["tool_input"] == masked
        exact = result(daemon.http.get("/api/v1/sessions/s/messages", params={"format": "openai"}))
        assert exact["messages"] == messages * 2
