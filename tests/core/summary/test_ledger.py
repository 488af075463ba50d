import json

import pytest

from support.summaries import chat, job, ledger, reply, step, user
from turnkeep.core.messages import tokens
from turnkeep.core.summary.builtin import BuiltinSummariser
from turnkeep.core.summary.ledger import Ledger, values_in


def rendered(messages, max_tokens):
    values = Ledger()
    for message in reversed(messages):
        values.add_message(message)
    return values.render(max_tokens)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("Your order is #W2378156.", "#W2378156"),
        ("See src/app/main.py:42:7: unused import", "src/app/main.py"),
        ("(saved to ~/.config/tool/settings.toml)", "~/.config/tool/settings.toml"),
        ("open '/home/ada/My Files/plan v2.pdf' now", "/home/ada/My Files/plan v2.pdf"),
        (r"wrote C:\Users\ada\out.txt", r"C:\Users\ada\out.txt"),
        ("at https://example.com/a?b=1&c=2.", "https://example.com/a?b=1&c=2"),
        ("mail ada.l@example.com, please", "ada.l@example.com"),
        ("job 550e8400-e29b-41d4-a716-446655440000 ended", "550e8400-e29b-41d4-a716-446655440000"),
        ("arn:aws:s3:::bucket-7/logs was made", "arn:aws:s3:::bucket-7/logs"),
        ("listening on 10.0.0.12:8443", "10.0.0.12:8443"),
        ("我的订单号是SF20240917001请查询", "SF20240917001"),
        ("文件在/data/报告/第三季度.xlsx里面", "/data/报告/第三季度.xlsx"),
        ("geändert: büro/übersicht.md", "büro/übersicht.md"),
        ('{"booking_code": "QWXZTP"}', "QWXZTP"),
        ('{"cards": {"card_991": {"limit": 5}}}', "card_991"),
        ('{"total": 1050.10}', "1050.10"),
        (r'{"cut_short": "first\nsrc/b.py\n/data/\u62a5\u544a.txt', "src/b.py"),
        (r'{"cut_short": "first\nsrc/b.py\n/data/\u62a5\u544a.txt', "/data/报告.txt"),
    ],
)
def test_a_value_is_found_with_its_exact_spelling(text, value):
    assert value in values_in(text)


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("Charged to card 4111 1111 1111 1120.", {"4111 1111 1111 1120"}),
        ("Charged to card 3782 822463 10005, at once", {"3782 822463 10005"}),
        ("Pay GB29 NWBK 6016 1331 9268 19 by Friday", {"GB29 NWBK 6016 1331 9268 19"}),
        ("Call +44 20 7946 0958.", {"+44 20 7946 0958"}),
        ('{"tracking_number": "9400 1000 0000 12"}', {"9400 1000 0000 12"}),
        ("ended: 481516 481517 481518", {"481516", "481517", "481518"}),
        ("12 40 10.0.0.12", {"10.0.0.12"}),
    ],
)
def test_a_number_written_in_groups_is_one_value(text, values):
    assert set(values_in(text)) == values


def test_a_number_written_in_groups_is_read_back_whole():
    later = Ledger()
    later.add_earlier(rendered(chat(user("Use card 4111 1111 1111 1120 for it.")), 200).splitlines()[1:])
    assert later.render(200) == "## Ledger\n- Used: card: `4111 1111 1111 1120`"


def test_ordinary_prose_has_no_values():
    assert values_in("Well, it's a one-way trip, i.e. there and/or back, on the 20th. Thanks!") == ()


def test_a_huge_output_gives_few_values_and_none_cut_in_two():
    names = [f"/srv/data/file_{number}.csv" for number in range(1_000_000)]
    values = values_in("Job run_77 wrote\n" + "\n".join(names) + "\nand ended as E4012")
    assert len(values) <= 64
    assert {"run_77", "E4012"} <= set(values) <= {"run_77", "E4012", *names}


def test_a_value_in_the_middle_of_a_long_output_is_found():
    assert "TICKET-4821" in values_in("nothing here " * 4000 + "TICKET-4821 " + "nothing here " * 4000)


def test_json_nested_too_deep_is_read_as_text():
    assert values_in("[" * 20_000 + '"ab_1234"' + "]" * 20_000) == ("ab_1234",)


def test_each_value_has_a_word_on_what_it_is():
    text = rendered(
        chat(user("It is about invoice INV-2291."), step("find", {"customer": "c_88"}, {"sku": "K9-11"})), 99
    )
    assert all(entry in text for entry in ("invoice: INV-2291", "customer: c_88", "sku: K9-11"))


def test_what_was_used_and_what_stands_alone_outlast_a_newer_crowd():
    listing = [{"item_id": f"item_{number:05}"} for number in range(300)]
    messages = chat(
        user("I am ada_77."),
        step("profile", {"region": "eu-west-1"}, {"card_id": "card_5521"}),
        step("catalogue", {}, listing),
        reply("The best is item_00250."),
    )
    text = rendered(messages, 80)
    assert all(value in text for value in ("ada_77", "eu-west-1", "card_5521", "item_00250"))
    assert tokens.count(text) <= 80
    assert text.endswith("…")


def test_values_survive_many_overviews_unchanged():
    odd = {"path": "/home/ada/My Files/plan v2.pdf", "marker": "stage_7:", "query": "a_1;", "名字": "张伟"}
    overview = BuiltinSummariser().summarise(job(step("open", odd, "ok"))).overview
    for number in range(30):
        overview = BuiltinSummariser().summarise(job(reply(f"Saw log_{number}."), overview=overview)).overview
    assert all(value in ledger(overview) for value in odd.values())


def test_a_used_value_gives_way_to_newer_ones_in_the_end():
    overview = ""
    for batch in range(20):
        steps = [step("get", {"order_id": f"ord_{batch}_{number}"}, json.dumps("ok")) for number in range(50)]
        overview = BuiltinSummariser().summarise(job(*steps, overview=overview)).overview
    assert all(f"ord_19_{number}" in ledger(overview) for number in range(50))
    assert "ord_0_" not in ledger(overview)


@pytest.mark.parametrize(
    "noise",
    [
        r'r"^[A-Za-z0-9._%+-]+@[a-z0-9.-]+$"',
        r"/^[0-9a-f]{8}-[0-9a-fA-F]{4}\b/gi",
        r"/\d+\.\d+/.test(x) (?P<user_id>\w+)",
        "105M/1.42G {score:.4f} ###1",
    ],
)
def test_patterns_and_progress_give_no_values(noise):
    found = values_in(f"src/a.py:3: {noise} [data-file-12] [2020-9-30]")
    assert set(found) == {"src/a.py", "data-file-12", "2020-9-30"}


def test_a_pattern_is_a_value_only_if_a_call_took_it():
    assert values_in(json.dumps({"rule": r"^\d{3}-x$", "id": "A1042"})) == ("A1042",)
    assert r"^\d{3}-x$" in rendered(chat(step("grep", {"pattern": r"^\d{3}-x$"}, "")), 200)
