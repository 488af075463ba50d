"""Writes small data directories in OpenViking's layout."""

import hashlib
import json
from pathlib import Path


def said(id, text=None, role="user", **more):
    parts = [{"type": "text", "text": text or f"text of {id}"}]
    return {"id": id, "role": role, "parts": parts, "created_at": "2025-03-04T05:06:07.123456+00:00", **more}


def turn(name):
    return [said(f"{name}-q"), said(f"{name}-a", role="assistant")]


def step(id, output="fine", **more):
    call = {"type": "tool", "tool_id": f"call-{id}", "tool_name": "sh", "tool_input": {}, "tool_status": "completed"}
    return said(id, role="assistant") | {"parts": [call | {"tool_output": output, **more}]}


def jsonl(messages):
    return "".join(json.dumps(message, ensure_ascii=False) + "\n" for message in messages)


class SourceSession:
    def __init__(self, root, id="s", user="default", account="default", **meta):
        self.folder = Path(root, "viking", account, "user", user, "sessions", id)
        self.archives = 0
        self.write(".meta.json", {"session_id": id, "created_at": "2025-03-04T05:00:00.000Z", **meta})
        self.live([])

    def write(self, name, content):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    def live(self, messages):
        return self.write("messages.jsonl", jsonl(messages))

    def archive(self, messages, overview=None, *, done=None, failed=False, checkpoint=None, working_memory=True):
        """`checkpoint` is an anchor's id and a text. With an overview it is done."""
        self.archives += 1
        name = f"history/archive_{self.archives:03}"
        phase1 = {
            "status": "ready",
            "created_at": "2025-03-04T06:00:00.000Z",
            "archived_message_ids": [message["id"] for message in messages],
            "queue_message": {"memory_policy": {"working_memory": {"enabled": working_memory}}},
        }
        meta = {"phase1": phase1}
        if checkpoint:
            meta["retention_plan"] = {"partial_turn": True, "turn_anchor_message_id": checkpoint[0]}
            meta["checkpoints"] = [{"turn_anchor_message_id": checkpoint[0], "abstract": checkpoint[1]}]
        self.write(f"{name}/.meta.json", meta)
        self.write(f"{name}/messages.jsonl", jsonl(messages))
        if overview:
            self.write(f"{name}/.overview.md", f"---\ndirectory: viking://somewhere/\n---\n\n{overview}")
        if overview or done is not None:
            self.write(f"{name}/.done", {"enable_working_memory": True} if done is None else done)
        if failed:
            self.write(f"{name}/.failed.json", {"error": "no model", "skipped": True})
        return self.folder / name

    def reset(self):
        self.archives += 1
        self.write(f"history/archive_{self.archives:03}/.done", {"context_reset": True, "enable_working_memory": False})

    def stored_step(self, id, output):
        self.write(f"tool-results/tr_{id}_00/output.txt", output)
        return step(
            id,
            "a preview",
            tool_output_ref=f"viking://user/default/sessions/s/tool-results/tr_{id}_00",
            tool_output_truncated=True,
            tool_output_sha256=hashlib.sha256(output.encode()).hexdigest(),
        )
