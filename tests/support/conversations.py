"""Seeded, untidy conversations in each format: missing, late and repeated results, blank text, odd ids and media.

They also have names and arguments that a model botched, fields that no request takes, hosted and async calls,
cache marks that pile up, images that a provider refuses, and messages without words.
"""

import json

PIXELS = "iVBORw0KGgoAAAANSUhEUgAABAAAAAQA" + "Qk9P" * 3000  # a PNG of 1,024 by 1,024
LONG_PAGE = "iVBORw0KGgoAAAANSUhEUgAABAAAAEAA" + "Qk9P" * 10  # and one of 1,024 by 16,384
SECRET = "PRIVATE-THOUGHT"
WORDS = [
    "flight",
    " ",
    "\n",
    "/usr/bin",
    "é",
    "漢字",
    "😀",
    "\ud83d",
    '"',
    "\\",
    "{",
    ").",
    "42",
    "<|endoftext|>",
    " the",
]
IDS = ["call_1", "call_2", "toolu_01A", "functions.read:0", "", "x" * 70, "call_9__thought__c2lnbmVk"]


def words(rng):
    return "".join(rng.choices(WORDS, k=rng.choice([0, 1, 3, 10, 60, 300])))


def arguments(rng):
    return {"path": words(rng), "lines": [1, 2.5, None]} if rng.random() < 0.8 else {}


def argument_text(rng):
    return rng.choice([json.dumps(arguments(rng)), json.dumps(arguments(rng), ensure_ascii=False), words(rng), "[1]"])


def name(rng):
    return rng.choices(["read", "browser.tabs.open", "read<|channel|>json"], [8, 1, 1])[0]


def bookkeeping(rng):
    return {"timestamp": 1767225600, "metadata": {"trace": "t1"}} if rng.random() < 0.2 else {}


def some(rng, *options):
    return [option for option in options if rng.random() < 0.5]


class OpenAI:
    def query(self, rng):
        image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PIXELS}"}}
        blocks = some(rng, {"type": "text", "text": words(rng)}, image, {"type": "text", "text": words(rng)})
        return [{"role": "user", "content": rng.choice([words(rng), blocks])}]

    def reply(self, rng, ids):
        calls = [
            {"id": id, "type": "function", "function": {"name": name(rng), "arguments": argument_text(rng)}}
            if rng.random() < 0.8
            else {"id": id, "type": "custom", "custom": {"name": "patch", "input": words(rng)}}
            for id in ids
        ]
        thinking = [{"type": "thinking", "thinking": SECRET, "signature": "c2ln"}]
        extra = dict(some(rng, ("reasoning_content", SECRET), ("thinking_blocks", thinking))) | bookkeeping(rng)
        if rng.random() < 0.1:
            extra |= {"name": "Front desk", "audio": {"id": "audio_1", "data": PIXELS, "transcript": words(rng)}}
        return [{"role": "assistant", "content": rng.choice([None, words(rng)]), "tool_calls": calls, **extra}]

    def results(self, rng, ids):
        blocks = [{"type": "text", "text": words(rng)} for _ in range(rng.randrange(3))]
        blocks += some(rng, {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PIXELS}"}})
        return [{"role": "tool", "tool_call_id": id, "content": rng.choice([words(rng), blocks])} for id in ids]


class Anthropic:
    def __init__(self):
        self.program = None  # the id of a server tool that an earlier reply left running
        self.programs = 0

    def blocks(self, rng):
        kind, data = rng.choices([("png", PIXELS), ("jpeg", PIXELS), ("png", LONG_PAGE), ("png", "")], [5, 1, 1, 1])[0]
        image = {"type": "image", "source": {"type": "base64", "media_type": f"image/{kind}", "data": data}}
        note = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": words(rng) + "."}}
        marked = {"type": "text", "text": words(rng), "cache_control": {"type": "ephemeral"}}
        return some(rng, {"type": "text", "text": words(rng)}, image, note, marked)

    def query(self, rng):
        effort = [{"role": "system", "content": [], "output_config": {"effort": "low"}}] if rng.random() < 0.2 else []
        return [*effort, {"role": "user", "content": rng.choice([words(rng), self.blocks(rng)])}]

    def reply(self, rng, ids):
        blocks = some(rng, {"type": "thinking", "thinking": SECRET, "signature": "c2ln"})
        if self.program and rng.random() < 0.7:
            output = {"type": "code_execution_result", "stdout": words(rng), "stderr": "", "return_code": 0}
            blocks.insert(0, {"type": "code_execution_tool_result", "tool_use_id": self.program, "content": output})
            self.program = None
        elif not self.program and rng.random() < 0.3:
            self.programs += 1
            self.program = f"srvtoolu_p{self.programs}"
            blocks += [{"type": "server_tool_use", "id": self.program, "name": "code_execution", "input": {}}]
        caller = {"caller": {"type": "code_execution_20250825", "tool_id": self.program}} if self.program else {}
        if rng.random() < 0.2:
            page = {"type": "web_search_result", "title": "A", "url": "https://a.example", "encrypted_content": PIXELS}
            blocks += [
                {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": arguments(rng)},
                {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": [page]},
            ]
        blocks += some(rng, {"type": "text", "text": words(rng)}, {"type": "text", "text": words(rng)})
        blocks += [{"type": "tool_use", "id": id, "name": name(rng), "input": arguments(rng), **caller} for id in ids]
        return [{"role": "assistant", "content": blocks, **bookkeeping(rng)}]

    def results(self, rng, ids):
        blocks = [
            {"type": "tool_result", "tool_use_id": id, "content": rng.choice([words(rng), self.blocks(rng)])}
            | rng.choice([{}, {"is_error": True}, {"status": "running"}])
            for id in ids
        ]
        if rng.random() < 0.3:
            return [{"role": "user", "content": [block]} for block in blocks]
        blocks += some(rng, {"type": "text", "text": words(rng)})
        return [{"role": "user", "content": rng.sample(blocks, len(blocks))}] if blocks else []


class Responses:
    def __init__(self):
        self.kinds = {}
        self.program = None

    def blocks(self, rng):
        image = {"type": "input_image", "image_url": f"data:image/png;base64,{PIXELS}", "detail": "auto"}
        return some(rng, {"type": "input_text", "text": words(rng)}, image, {"type": "input_text", "text": words(rng)})

    def query(self, rng):
        return [{"role": "user", "content": rng.choice([words(rng), self.blocks(rng)])}]

    def reply(self, rng, ids):
        def item(prefix, kind, **fields):
            return {"type": kind, "id": f"{prefix}_{rng.randrange(10**9) if rng.random() < 0.9 else 1}", **fields}

        def reasoning():
            return item("rs", "reasoning", summary=[{"type": "summary_text", "text": SECRET}], encrypted_content=PIXELS)

        items = [{"id": f"msg_{rng.randrange(10**9)}"}] if rng.random() < 0.1 else []
        items += some(rng, reasoning())
        if rng.random() < 0.2:
            items += [item("ws", "web_search_call", status="completed", action={"type": "search", "query": "fares"})]
            items += some(rng, item("ig", "image_generation_call", status="completed", result=PIXELS), reasoning())
        if self.program and rng.random() < 0.7:
            items += [item("po", "program_output", call_id=self.program, result=words(rng), status="completed")]
            self.program = None
        elif not self.program and rng.random() < 0.2:
            self.program = f"call_p{rng.randrange(10**9)}"
            items += [item("pg", "program", call_id=self.program, code=words(rng), fingerprint="Zg")]
        how = rng.choice([{}, {}, {"async": True}, {"parsed_arguments": {}}, bookkeeping(rng)])
        if self.program:
            how = {"caller": {"type": "program", "caller_id": self.program}}
        content = [{"type": "output_text", "text": words(rng), "annotations": [], **dict(some(rng, ("parsed", {})))}]
        items += some(rng, item("msg", "message", role="assistant", status="completed", content=content))
        for id in ids:
            options = [
                item("fc", "function_call", name=name(rng), arguments=argument_text(rng), **how),
                item("ctc", "custom_tool_call", name="patch", input=words(rng)),
                item("sh", "shell_call", action={"commands": [words(rng)]}),
                item(
                    "cu", "computer_call", action={"type": "screenshot"}, pending_safety_checks=[], status="completed"
                ),
            ]
            call = rng.choices(options, [5, 1, 1, 1] if id else [1, 1, 0, 0])[0]
            self.kinds[id] = call["type"]
            items.append({**call, "call_id": id})
        return items

    def results(self, rng, ids):
        outputs = {
            "shell_call": [{"stdout": words(rng), "stderr": words(rng), "outcome": {"type": "exit", "exit_code": 0}}],
            "computer_call": {"type": "computer_screenshot", "image_url": f"data:image/png;base64,{PIXELS}"},
        }
        return [
            {
                "type": f"{kind}_output",
                "call_id": id,
                "output": outputs.get(kind, rng.choice([words(rng), self.blocks(rng)])),
            }
            for id in ids
            for kind in [self.kinds[id]]
        ]


class Native:
    def query(self, rng):
        return [{"role": "user", "parts": [{"type": "text", "text": words(rng)}]}]

    def reply(self, rng, ids):
        parts = some(rng, {"type": "reasoning", "text": SECRET}, {"type": "text", "text": words(rng)})
        for id in ids:
            call = {"type": "tool", "tool_id": id, "tool_name": rng.choice(["read", ""]), "tool_input": arguments(rng)}
            parts.append(call | dict(some(rng, ("tool_output", words(rng)))))
        return [{"role": "assistant", "parts": parts}]

    def results(self, rng, ids):
        parts = [{"type": "tool", "tool_id": id, "tool_output": words(rng), "tool_status": "completed"} for id in ids]
        return [{"role": "user", "parts": parts}] if parts else []


WRITERS = {"openai": OpenAI, "anthropic": Anthropic, "responses": Responses, "native": Native}


def untidy(format, rng, steps=12):
    writer, messages, late = WRITERS[format](), [], []
    for _ in range(steps):
        roll = rng.random()
        if roll < 0.1:
            text = words(rng)
            said = {"parts": [{"type": "text", "text": text}]} if format == "native" else {"content": text}
            messages.append({"role": "system", **said})
        elif roll < 0.35:
            messages += writer.query(rng)
        elif roll < 0.45:
            messages += writer.results(rng, late)
            late = []
        else:
            ids = rng.choices(IDS, k=rng.randrange(4))
            messages += writer.reply(rng, ids)
            answered = rng.sample(ids, len(ids) if rng.random() < 0.7 else rng.randrange(len(ids) + 1))
            late += [id for id in ids if id not in answered or rng.random() < 0.2]
            messages += writer.results(rng, answered)
    return messages
