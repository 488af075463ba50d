import json

import pytest

from support.summaries import chat, job, reply, step, user
from turnkeep.core.context.shorten.overview import LeftOut, shorten_overview
from turnkeep.core.summary.builtin import BuiltinSummariser
from turnkeep.core.summary.ledger import values_in
from turnkeep.core.summary.masking import MASK, mask
from turnkeep.core.summary.summariser import CustomSummariser

RANDOM = "Zq8xT3vLm9Rw2Kd7Yb5Nc1Hf6Js4Pg0AeUi7"
KEY_LINES = "\n".join([RANDOM * 2] * 20)
BEGIN, END = (f"-----{word} RSA PRIVATE KEY-----" for word in ("BEGIN", "END"))

# Put together here, so that no scanner takes this file for a leak.
CREDENTIALS = [
    *(prefix + RANDOM for prefix in ("sk-", "sk-proj-", "sk-ant-api03-", "sk_live_", "ghp_", "github_pat_", "glpat-")),
    *(prefix + RANDOM for prefix in ("xoxb-12-", "AIza", "ya29.", "hf_", "npm_", "pypi-Ag", "whsec_")),
    "AKIA" + RANDOM[:16].upper(),
    f"eyJ{RANDOM}.eyJ{RANDOM}.{RANDOM}",
    f"postgres://ada:{RANDOM}@db.example/app",
    f"redis://:p@ss{RANDOM}@db.example",
    f"https://api.example/v1?access_token={RANDOM}&page=2",
    f"Authorization: Bearer {RANDOM}",
    f"Authorization: Basic {RANDOM}==",
    f"export AWS_SECRET_ACCESS_KEY={RANDOM}/x+",
    f"DB_PASSWORD={RANDOM}",
    f"my password is {RANDOM}",
    f'"client_secret": "{RANDOM}"',
    f"X-Api-Key: {RANDOM}",
    f"数据库密码是{RANDOM}，别告诉别人",
    *(json.dumps({"password": start + RANDOM}) for start in ("$", "ab(", "ab'", "*", "<", "{")),
    json.dumps({"api_keys": ["first-0123456789", RANDOM]}),
    json.dumps({"name": "DB_PASSWORD", "value": RANDOM}),
    f"- name: DB_PASSWORD\n  value: {RANDOM}",
    *(f"cli --{flag} {RANDOM} -v" for flag in ("password", "token", "api-key", "db-pass", "client-secret")),
    f"curl -s -u ada:{RANDOM} https://api.example",
    *(f"{name}={RANDOM}" for name in ("DB_PASS", "GRAFANA_PASS", "SECRET_KEY_BASE")),
    *(lead + RANDOM for lead in ("my password is: ", "The password for the db is ", "我的密码是：", "数据库密码 ")),
    *(lead + RANDOM for lead in ("**Password:** ", "**Password**: ", "Password:\n", "password        = ")),
    f"我的密码是“{RANDOM}”",
    f"<password>{RANDOM}</password>",
    f"\x1b[32mghp_{RANDOM}",
    f"\x1b[1mpassword\x1b[0m: {RANDOM}",
    f"İİİ password={RANDOM}",
    f"{BEGIN}\n{KEY_LINES}\n{END}",
    f"{BEGIN}\n{KEY_LINES}",
    f"{KEY_LINES}\n{END}",
]


def leaks(text):
    return RANDOM[2:12].lower() in text.lower()


@pytest.mark.parametrize("credential", CREDENTIALS, ids=range(len(CREDENTIALS)))
def test_a_credential_is_masked_and_its_surroundings_stay(credential):
    for text in (f"Before:\n{credential}\n(after)", json.dumps(f"Before:\n{credential}\n(after)", ensure_ascii=False)):
        masked = mask(text)
        assert not leaks(masked)
        assert all(kept in masked for kept in ("Before:", MASK, "(after)"))
        assert mask(masked) == masked


@pytest.mark.parametrize(
    "text",
    [
        "task-management-service-2024-backend",
        "pip install sk-learn",
        "commit 965ceca9fd796940050d6fc817707bba1c4f9bff",
        "550e8400-e29b-41d4-a716-446655440000",
        "http://localhost:8080/users/ada@example.com",
        "git@github.com:org/repo.git",
        "password = read_password()",
        "password: str",
        "login(password=password)",
        "The password is required.",
        "api_key=os.environ['KEY']",
        "API_KEY=${API_KEY}",
        '{"key": "PROJECT-12345", "max_tokens": 100000000, "next_page_token": "CgwI8a7b6c5d4e"}',
        '{"primary_key": "ORD-2024-00017", "boarding_pass": "BP-771234", "keys": ["ORD-2024-00017"]}',
        '{"password": "${DB_PASSWORD}", "passenger": "ada_1234", "name": "region", "value": "eu-west-1234"}',
        "cli --max-tokens 100000000 --password-file /run/secret1 --password $DB_PASSWORD --key ORD-2024-00017",
        "if not password:\n    raise Missing404",
        "docker run -u 1000:1000 app",
        "Reset the password 2024-05-01, and all tests pass: 12345",
        "PWD=/home/ada/project1",
    ],
)
def test_what_only_looks_like_a_credential_stays(text):
    assert mask(text) == text


@pytest.mark.parametrize(
    "output",
    [f"login with password {RANDOM} for", json.dumps({"value": RANDOM, "name": "DB_PASS"}), '{"api_key": "Zq8x1"}'],
)
def test_the_ledger_drops_a_value_under_a_secrets_name(output):
    assert values_in(output) == tuple(value for value in ["DB_PASS"] if value in output)
    assert values_in(json.dumps({"primary_key": RANDOM})) == (RANDOM,)


def test_a_credential_is_found_wherever_it_falls_in_a_long_text():
    assert not leaks(mask("".join(f"{'word ' * (n % 50)}password: {RANDOM}\n" for n in range(3000))))


@pytest.mark.parametrize("credential", CREDENTIALS, ids=range(len(CREDENTIALS)))
def test_nothing_derived_holds_a_credential(credential):
    groups = (
        user(f"Always use {credential}"),
        step("deploy", {"note": credential, "password": RANDOM}, {"note": credential, "api_key": RANDOM}),
        step("read", {"path": ".env"}, f"{'filler ' * 3000}\n{credential}\n{'filler ' * 3000}"),
        reply(f"I used {credential}"),
    )
    work = job(*groups, anchor=chat(*groups)[0], memory_types=("fact",), overview=credential, checkpoint=credential)
    requests = []

    def echo(request):
        requests.append(request)
        memory = {"type": "fact", "text": credential, "sources": [1]}
        return {"facts": [credential], "checkpoint": credential, "memories": [memory]}

    derived = [
        BuiltinSummariser().summarise(work),
        CustomSummariser(echo).summarise(work),
        shorten_overview(credential, LeftOut(work.messages, work.messages), [], "", 2000, 4000),
        [values_in(result.text) for message in work.messages for result in message.results],
    ]
    assert requests
    assert not leaks(repr([derived, requests]))


@pytest.mark.parametrize("text", ["My SSN is {}.", "social security number: {}", '{{"user_ssn": "{}"}}'])
@pytest.mark.parametrize("number", ["078 05 1120", "078051120", "078.05.1120"])
def test_a_social_security_number_is_masked_after_its_name_however_it_is_spaced(text, number):
    assert mask(text.format(number)) == text.format(MASK)
    assert mask(f"className {number}") == f"className {number}"
