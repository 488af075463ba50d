"""Images cost by their pixels and PDFs by their pages, and a context has only so many."""

import base64
import io
import json
import struct
import zlib
from itertools import pairwise

import pypdf
import pytest

from support.chat import call
from support.provider_rules import check
from turnkeep import Runtime
from turnkeep.core.messages import media
from turnkeep.core.messages.parts import Media, part_tokens


@pytest.fixture
def runtime(tmp_path):
    with Runtime(tmp_path) as runtime:
        yield runtime


def png(width, height, size=0):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0)
    return (b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + struct.pack(">I", zlib.crc32(header))).ljust(size, b"\0")


def jpeg(width, height):
    comment = b"\xff\xfe" + struct.pack(">H", 60_002) + bytes(60_000)
    return b"\xff\xd8" + comment + b"\xff\xc0" + struct.pack(">HBHHB", 11, 8, height, width, 1) + b"\1\x11\0\xff\xd9"


def pdf(pages):
    writer, file = pypdf.PdfWriter(), io.BytesIO()
    for _ in range(pages):
        writer.add_blank_page(612, 792)
    writer.write(file)
    return file.getvalue()


def encoded(data):
    return base64.b64encode(data).decode()


def cost(kind, data):
    return part_tokens(Media(kind, f"data:x/y;base64,{encoded(data)}"))


def image(data):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded(data)}}


def screenshot(number, data):
    call = {"type": "tool_use", "id": f"c{number}", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": f"c{number}", "content": [image(data)]}
    return [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]


@pytest.mark.parametrize("make", [png, jpeg, lambda w, h: b"GIF89a" + struct.pack("<HH", w, h) + bytes(30)])
def test_an_image_costs_by_its_pixels(make):
    sizes = [(16, 16), (600, 600), (1092, 1092), (60_000, 60_000)]
    assert [cost("image", make(*size)) for size in sizes] == [255, 765, 1590, 3000]


def test_a_pdf_costs_by_its_pages():
    assert cost("file", pdf(90)) == 90 * cost("file", pdf(1)) == 90 * media.PAGE_TOKENS
    assert part_tokens(Media("file", encoded(pdf(3)))) == 3 * media.PAGE_TOKENS


@pytest.mark.parametrize("kind", ["image", "file"])
@pytest.mark.parametrize(
    "url", ["", "https://example.com/a,b.png", "data:image/png;base64,A", "data:,é", encoded(png(0, 0)), "/etc/hosts"]
)
def test_what_cannot_be_measured_costs_a_flat_figure(kind, url):
    assert part_tokens(Media(kind, url)) == media.UNMEASURED_TOKENS


@pytest.mark.parametrize(
    "data", [pdf(3)[:200], pdf(3).replace(b"/Count 3", b"/Count -"), b"%PDF-1.4 1 0 obj " + b"[" * 90_000]
)
def test_a_damaged_pdf_costs_by_its_size(data):
    assert cost("file", data) == media.PAGE_TOKENS


@pytest.mark.parametrize(
    ("data", "steps", "most"),
    [(png(1280, 800, 750_000), 40, 27), (png(9, 9), 90, 50), (png(2560, 1440), 40, 20)],
    ids=["bytes", "count", "large"],
)
def test_the_oldest_give_way_and_seldom(runtime, tmp_path, data, steps, most):
    session = runtime.session("s", format="anthropic")
    session.append({"role": "user", "content": "Book it."})
    contexts = []
    for number in range(steps):
        session.append(screenshot(number, data))
        contexts.append(session.context(900_000))
    shown = [[isinstance(m["content"][0]["content"], list) for m in context.messages[2::2]] for context in contexts]
    assert max(map(sum, shown)) == most
    assert all(flags == sorted(flags) and flags[-1] for flags in shown)
    changes = [later.messages[: len(one.messages)] != one.messages for one, later in pairwise(contexts)]
    assert changes == [one.epoch != later.epoch for one, later in pairwise(contexts)]
    assert 1 <= sum(changes) <= 2
    assert "read_history has it as attachment 1" in contexts[-1].messages[2]["content"][0]["content"]
    with Runtime(tmp_path) as other:
        assert other.session("s", format="anthropic").context(900_000) == contexts[-1]


@pytest.mark.parametrize(
    ("data", "shown"),
    [
        (jpeg(9, 9), "image/jpeg"),
        (png(1280, 8001), "over 8000 pixels"),
        (png(9, 9, 8_000_000), "over 10 MB"),
        (b"", "no JPEG"),
    ],
    ids=["mislabelled", "long", "heavy", "empty"],
)
def test_an_image_that_anthropic_refuses_does_not_end_the_session(runtime, data, shown):
    session = runtime.session("s", format="anthropic")
    chat = [{"role": "user", "content": [image(data)]}, *screenshot(1, data)]
    session.append(chat)
    messages = session.context().messages
    check("anthropic", messages)
    assert json.dumps(messages).count(shown) == 2
    assert list(session.history()) == chat


@pytest.mark.parametrize("format", ["openai", "responses"])
@pytest.mark.parametrize(
    ("claimed", "data", "shown"),
    [
        ("png", jpeg(9, 9), "data:image/jpeg;"),
        ("png", png(1280, 8001), "data:image/png;"),
        ("png", b"", "no JPEG"),
        ("png", b"<!DOCTYPE html><title>Not found</title>", "no JPEG"),
        ("svg+xml", b"<svg />", "no JPEG"),
    ],
    ids=["mislabelled", "long", "empty", "an error page", "a drawing"],
)
def test_an_image_that_openai_refuses_does_not_end_the_session(runtime, format, claimed, data, shown):
    url = f"data:image/{claimed};base64,{base64.b64encode(data).decode()}"
    if format == "openai":
        blocks = [{"type": "image_url", "image_url": {"url": url}}]
        steps = [call("c"), {"role": "tool", "tool_call_id": "c", "content": blocks}]
    else:
        blocks = [{"type": "input_image", "image_url": url, "detail": "auto"}]
        steps = [
            {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": blocks},
            {"type": "computer_call", "call_id": "d", "action": {"type": "screenshot"}},
            {
                "type": "computer_call_output",
                "call_id": "d",
                "output": {"type": "computer_screenshot", "image_url": url},
            },
        ]
    session = runtime.session("s", format=format)
    chat = [{"role": "user", "content": blocks}, *steps]
    session.append(chat)
    messages = session.context().messages
    check(format, messages)
    assert json.dumps(messages).count(shown) == 1 + len(steps) // 2
    assert list(session.history()) == chat


@pytest.mark.parametrize("type", ["application/pdf", "text/plain", "audio/mp3", "video/mp4"])
def test_another_kind_of_file_in_an_image_url_is_kept_since_litellm_takes_it(runtime, type):
    message = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": f"data:{type};base64,JVBERi0x"}}]}
    session = runtime.session("s")
    session.append(message)
    assert session.context().messages == [message]


def test_a_tools_image_from_another_format_reaches_an_openai_chat_model(runtime):
    session = runtime.session("s", format="anthropic")
    session.append([{"role": "user", "content": "Look."}, *screenshot(1, png(9, 9))])
    messages = session.context(format="openai").messages
    check("openai", messages)
    url = f"data:image/png;base64,{base64.b64encode(png(9, 9)).decode()}"
    assert messages[-1] == {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}


def test_one_message_keeps_as_many_as_it_may(runtime):
    session = runtime.session("s", format="anthropic")
    session.append({"role": "user", "content": [image(png(9, 9 + n)) for n in range(60)]})
    assert [block["type"] for block in session.context().messages[0]["content"]] == ["text"] * 10 + ["image"] * 50


@pytest.mark.parametrize("format", ["anthropic", "responses", "openai"])
def test_the_agent_gets_an_archived_attachment_back(runtime, format):
    session = runtime.session("s", format=format)
    pictures = {"role": "user", "content": [image(png(9, 9)), image(png(7, 7))]}
    session.append(pictures, ids=["m"], format="anthropic")
    session.commit().wait()

    def ask(**arguments):
        call = {"type": "tool_use", "id": "c", "name": "read_history", "input": arguments}
        if format == "responses":
            call = {"type": "function_call", "call_id": "c", "name": "read_history", "arguments": json.dumps(arguments)}
        reply = {"role": "assistant", "content": [call]} if format == "anthropic" else call
        if format == "openai":
            function = {"name": "read_history", "arguments": json.dumps(arguments)}
            call = {"id": "c", "type": "function", "function": function}
            reply = {"role": "assistant", "tool_calls": [call]}
        session.append([reply, session.run_tool(call)])
        messages = session.context().messages
        assert not any("image_url" in json.dumps(message) for message in messages if message.get("role") == "tool")
        return json.dumps(messages[-1])

    assert encoded(png(7, 7)) in ask(message_id="m", attachment=2)
    assert "has 2 attachments" in ask(message_id="m", attachment=3)
    assert "needs message_id" in ask(attachment=1)


@pytest.mark.parametrize("format", ["openai", "responses", "anthropic"])
def test_a_file_that_is_over_the_budget_is_named_in_its_notice(runtime, format):
    file = {"filename": "lease.pdf", "file_data": f"data:application/pdf;base64,{encoded(pdf(90))}"}
    content = [{"type": "text", "text": "When does it end?"}, {"type": "file", "file": file}]
    session = runtime.session(token_budget=4000)
    session.append({"role": "user", "content": content}, ids=["lease"])
    shown = json.dumps(session.context(format=format).messages, ensure_ascii=False)
    assert "When does it end?" in shown
    assert "[file not shown: lease.pdf] [… shortened; read_history has all of message lease …]" in shown
