"""Hides well-known credential shapes in all that is derived from messages. The messages themselves stay exact."""

import re
from collections.abc import Iterator

MASK = "[masked]"

_SLICE_CHARS = 1 << 16  # a regex holds the GIL for as long as it runs
_BREAK = re.compile(r"[\n,]")


def _token(prefix: str, rest: str) -> tuple[str, re.Pattern[str]]:
    """The prefix comes first so that the regex can skip to it. It starts a word, or follows an escape such as \\n."""
    literal = re.escape(prefix)
    starts = rf"(?:(?<![A-Za-z0-9]{literal})|(?<=\\[nrt]{literal})|(?<=%[0-9A-F]{{2}}{literal}))"
    return prefix, re.compile(literal + starts + rest, re.ASCII)


_RANDOM = r"(?=[\w-]{0,200}[A-Z0-9])"
_TOKENS = (
    _token("sk-", rf"(?:(?:ant|proj|svcacct|admin|or)-[\w-]{{16,}}|{_RANDOM}[\w-]{{20,}}|[a-z]{{32,}})"),
    _token("sk_", r"(?:(?:live|test)_\w{10,}|[a-f0-9]{32,})"),
    _token("rk_", r"(?:live|test)_\w{10,}"),
    _token("whsec_", r"[\w+/=]{20,}"),
    *(_token(f"gh{kind}_", r"[A-Za-z0-9]{20,}") for kind in "pousr"),
    _token("github_pat_", r"\w{20,}"),
    _token("glpat-", r"[\w-]{16,}(?:\.\w+)*"),
    _token("xox", r"[a-z]-[\w-]{10,}"),
    _token("xapp-", r"\d-[\w-]{10,}"),
    _token("hooks.slack.com/services/", r"[\w/]{20,}"),
    _token("AKIA", r"[A-Z0-9]{16}\b"),
    _token("ASIA", r"[A-Z0-9]{16}\b"),
    _token("AIza", r"[\w-]{30,}"),
    _token("ya29.", r"[\w.-]{20,}"),
    _token("GOCSPX-", r"[\w-]{20,}"),
    _token("hf_", r"[A-Za-z0-9]{30,}"),
    _token("gsk_", r"[A-Za-z0-9]{30,}"),
    _token("xai-", r"[A-Za-z0-9]{30,}"),
    _token("npm_", r"[A-Za-z0-9]{30,}"),
    _token("pypi-", r"Ag[\w-]{30,}"),
    _token("dop_v1_", r"[a-f0-9]{40,}"),
    _token("dckr_pat_", r"[\w-]{20,}"),
    _token("shpat_", r"[a-fA-F0-9]{30,}"),
    _token("hvs.", r"[\w-]{24,}"),
    _token("SG.", r"[\w-]{16,64}\.[\w-]{16,}"),
    _token("eyJ", r"(?<![_-]eyJ)[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*"),
)

_URL_PASSWORD = re.compile(r"(://[^\s/:@\"'<>]{0,128}:)(?!\d{1,5}[/?#,])[^\s/\"'<>]{1,256}(?=@[\w\[])")

# Matched against lower-cased text. The last group is the secret.
_NAMES = ("password", "passwd", "passphrase", "pwd", "secret", "token", "key", "密码", "密钥", "口令")
_ASSIGNED = (
    r"""\\?["']?[ \t]{0,4}(?:[:=：]|is |是|为)[ \t]{0,4}(\\?["'`])?"""
    r"""((?(1)[^\n"'`\\]{4,512}|[^\x00- "'`\\&,;}\x7f-\U0010ffff]{4,512}))"""
)
_NAMED = tuple((name, re.compile(name + _ASSIGNED)) for name in _NAMES)
_SECRET_KEY = re.compile(r"(?:api|access|secret|private|account|signing|encryption|master|auth|subscription)[_ -]?$")
_PLAIN_TOKEN = re.compile(r"(?:page|next|continuation|pagination|sync|cursor|idempotency)[_-]?$")
_SCHEMES = (
    ("bearer ", re.compile(r"bearer ([a-z0-9_.~+/=-]{16,})")),
    ("authorization", re.compile(r"""authorization\\?["']?: ?\\?["']?(?:basic|token|bearer) ([a-z0-9_.~+/=-]{8,})""")),
)
_CODE = re.compile(r"[$<{\[%*(]|[a-z_.]+[(\[]|[a-z_]+(?:\.[a-z_]+)+$|(?:none|null|true|false|string|undefined)\b")
_LOWER = {code: code + 32 for code in range(ord("A"), ord("Z") + 1)}

_KEY_MARK = re.compile(r"-----(BEGIN|END) [A-Z0-9 ]{0,24}PRIVATE KEY(?: BLOCK)?-----")
_KEY_BODY = re.compile(r"(?:[\s\\]|(?<=\\)[nr]|[A-Za-z0-9+/=]{16,}+|(?:Proc-Type|DEK-Info|Version): [^\n\\]*){0,1000}+")
_KEY_BODY_BACKWARDS = re.compile(r"\s*+[A-Za-z0-9+/=]*+(?:[\s\\]++[A-Za-z0-9+/=]{40,}+)*+")
_KEY_CHARS = 16_384


def mask(text: str) -> str:
    if len(text) < 8:
        return text
    if "PRIVATE KEY" in text:
        text = _without(text, _private_keys(text))
    return _mask_slice(text) if len(text) <= _SLICE_CHARS else "".join(map(_mask_slice, _slices(text)))


def _slices(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        seam = _BREAK.search(text, start + _SLICE_CHARS)
        end = seam.end() if seam else len(text)
        yield text[start:end]
        start = end


def _mask_slice(text: str) -> str:
    for prefix, pattern in _TOKENS:
        if prefix in text:
            text = pattern.sub(MASK, text)
    if "://" in text and "@" in text:
        text = _URL_PASSWORD.sub(rf"\1{MASK}", text)
    lowered = text.lower()
    if len(lowered) != len(text):  # a few letters grow, which would shift every position
        lowered = text.translate(_LOWER)
    spans = sorted(_named_secrets(lowered))
    return _without(text, iter(spans)) if spans else text


def _named_secrets(text: str) -> Iterator[tuple[int, int]]:
    for word, pattern in _SCHEMES:
        if word in text:
            yield from (match.span(1) for match in pattern.finditer(text))
    for name, pattern in _NAMED:
        if name in text:
            yield from (match.span(2) for match in pattern.finditer(text) if _is_secret(name, match))


def _is_secret(name: str, match: re.Match[str]) -> bool:
    """Tells `password = "hunter2"` from `password = read_password()`, and an API key from a dictionary's."""
    value, quoted = match[2].rstrip(".)"), bool(match[1])
    before = match.string[max(0, match.start() - 16) : match.start()]
    if _CODE.match(value) or (name == "key" and not _SECRET_KEY.search(before)):
        return False
    has_digit = any(map(str.isdigit, value))
    if name in ("token", "key", "secret"):
        is_long = len(value) >= (8 if has_digit else 20) and (has_digit or "_" not in value)
        return is_long and " " not in value and not _PLAIN_TOKEN.search(before)
    if name == "pwd" and value.startswith("/"):
        return False
    is_setting = match.string[match.end(0) - len(match[2]) - 1] == "=" and value != name
    return quoted or has_digit or is_setting or not value.replace("_", "").isalpha()


def _private_keys(text: str) -> Iterator[tuple[int, int]]:
    """An excerpt may hold only the start of a key, or only its end."""
    marks = list(_KEY_MARK.finditer(text))
    done = 0
    for mark, following in zip(marks, [*marks[1:], None], strict=False):
        if mark.start() < done:
            continue
        start, end = mark.span()
        if mark[1] == "END":
            body = _KEY_BODY_BACKWARDS.match(text[max(done, start - _KEY_CHARS) : start][::-1])
            start -= body.end() if body else 0
        elif following and following[1] == "END" and following.start() - end < _KEY_CHARS:
            end = following.end()
        elif body := _KEY_BODY.match(text, end):
            end += len(body[0].rstrip())
        yield start, end
        done = end


def _without(text: str, spans: Iterator[tuple[int, int]]) -> str:
    kept, done = [], 0
    for start, end in spans:
        if start >= done:
            kept += [text[done:start], MASK]
        done = max(done, end)
    return "".join([*kept, text[done:]])
