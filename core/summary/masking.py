"""Hides well-known credential shapes in all that is derived from messages. The messages themselves stay exact."""

import re
from collections.abc import Iterable, Iterator

from turnkeep.core.text_cache import remembered

MASK = "[masked]"

_SLICE_CHARS = 1 << 16  # a regex holds the GIL for as long as it runs
_COLOUR = re.compile(r"(?:\x1b|\\{1,8}u001[bB])\[[0-9;]{0,40}[mK]")  # a terminal's, which would cling to a secret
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

# A social security number. The search starts from its middle, since a regex can skip to a literal.
_SSN_END = re.compile(r"-(?<=(?<![\w./-])\d{3}-)\d\d-\d{4}(?![\w/-])", re.ASCII)

# These are matched against lower-cased text.
_NAMES = {
    "pass": "pass(?:words?|wd|phrase|code)?",
    "pwd": "pwd",
    "secret": "secrets?",
    "token": "tokens?",
    "key": "key(?:s|_base)?",
    **{name: name for name in ("密码", "密钥", "口令")},
}
_QUOTE = r"""\\{0,7}+["'`]"""
_GAP = r"[ \t]{0,64}+"
_NEWLINE = r"(?:\r?\n|(?:\\r)?\\n)"
_QUOTED = rf"(?P<quote>{_QUOTE}|[“‘「])(?P<quoted>(?:(?!(?P=quote))(?:\\.|[^\n”’」])){{4,512}}+)"
_GIVEN = (
    rf"(?:(?:{_QUOTE})?,?(?:{_NEWLINE})?{_GAP}(?:{_QUOTE})?(?<![a-z])value(?:{_QUOTE})?{_GAP}[:=]"  # name, then value
    rf"|(?:{_QUOTE}|\*\*?)?{_GAP}(?:=>|:=|=|(?:(?:is|是|为) ?)?[:：](?:\*\*)?(?P<below>{_GAP}{_NEWLINE})?|是|为)"
    r"|(?: (?:for|of|to|on)(?: [\w.@-]{1,32}+){1,3}?)?(?:\*\*)? is:? "
    r"|>(?P<element>[^<\n]{4,512}+)(?=</)"
    r"|(?P<spaced> ))"
    rf"(?(element)|{_GAP}(?:\[(?P<list>(?=(?:\s|\\n){{0,64}}+{_QUOTE})[^\]]{{4,4096}}+)|{_QUOTED}"
    r"""|(?P<bare>[^\x00- "'`\\&,;}\x7f-\U0010ffff]{4,512}+)))"""
)
_NAMED = tuple((word, re.compile(f"(?P<name>{name})(?![a-hj-z]){_GIVEN}")) for word, name in _NAMES.items())
_ITEM = re.compile(rf"""({_QUOTE})((?:(?!\1).)*+)\1""")
_FLAG = re.compile(r"(?<![\w-])--[a-z_-]*$")
_LINE_END = re.compile(rf"""{_GAP}(?:{_NEWLINE}|\\*"|$)""")
_LOGIN = re.compile(
    r"""curl\b(?:[^\n]|(?<=\\)\n){0,400}?\s(?:-[a-z]{0,4}u ?|--(?:proxy-)?user[ =])\\*["']?[\w.@$+-]{0,64}+:"""
    r"""(?!\$[{(]|\$[a-z_]+\b)([^\s"'\\]{1,256})"""
)
_SECRET_PASS = re.compile(
    r"""(?:(?:db|database|user|admin|root|login|auth|smtp|mail|ftp|ssh|sql|pg|redis|proxy)[_.-]?|--|["'<])$"""
)
_SECRET_KEY = re.compile(r"(?:api|access|secret|private|account|signing|encryption|master|auth|subscription)[_ -]?$")
_PLAIN_TOKEN = re.compile(r"(?:page|next|continuation|pagination|sync|cursor|idempotency)[_-]?$")
_NAMED_SSN = re.compile(r"(?:(?<![a-z])ssn|social[ _-]?security)[^\d\n]{0,24}+(\d{3}[ .]?\d\d[ .]?\d{4})(?!\d)")
_SCHEMES = (
    ("ssn", _NAMED_SSN),
    ("social", _NAMED_SSN),
    ("curl", _LOGIN),
    ("bearer ", re.compile(r"bearer ([a-z0-9_.~+/=-]{16,})")),
    ("authorization", re.compile(r"""authorization\\?["']?: ?\\?["']?(?:basic|token|bearer) ([a-z0-9_.~+/=-]{8,})""")),
)
_PLACEHOLDER = re.compile(
    r"\$(?:[{(].*|[A-Z_]+|[a-z_]+|[A-Z]+(?:_[A-Z0-9]+)+)|\{\{.*|\{[\w.\[\]'\"]*\}|<[^>]*>|<[A-Za-z_-]+|%\(.*|%\w+%"
    r"|[*•.]*|\[masked\].*|(?i:none|null|true|false|string|undefined)\b.*"
)
_CODE = re.compile(r"[<{\[(]|[a-z_.]+[(\[]|[a-z_]+(?:\.[a-z_]+)+$|\$[a-z_]+[-/:\[.]|\*+[a-z_]+$")
_SECRET_NAME = re.compile(rf"(?:{'|'.join(_NAMES.values())})$")
_LOWER = {code: code + 32 for code in range(ord("A"), ord("Z") + 1)}

_KEY_MARK = re.compile(r"-----(BEGIN|END) [A-Z0-9 ]{0,24}PRIVATE KEY(?: BLOCK)?-----")
_KEY_BODY = re.compile(r"(?:[\s\\]|(?<=\\)[nr]|[A-Za-z0-9+/=]{16,}+|(?:Proc-Type|DEK-Info|Version): [^\n\\]*){0,1000}+")
_KEY_BODY_BACKWARDS = re.compile(r"\s*+[A-Za-z0-9+/=]*+(?:[\s\\]++[A-Za-z0-9+/=]{40,}+)*+")
_KEY_CHARS = 16_384


def mask(text: str) -> str:
    if len(text) < 8:
        return text
    if "\x1b" in text or "\\u001" in text:
        text = _COLOUR.sub("", text)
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
    numbers = ((match.start() - 3, match.end()) for match in _SSN_END.finditer(text))
    spans = sorted([*_named_secrets(lowered, text), *numbers])
    return _without(text, spans) if spans else text


@remembered(200_000)
def is_secret_name(label: str) -> bool:
    """Whether a field or variable of this name holds a credential, as `db_password` does and `primary_key` does not."""
    lowered = label.translate(_LOWER)
    match = _SECRET_NAME.search(lowered)
    return match is not None and _names_a_secret(match[0], lowered[: match.start()], label[match.start() :])


def _names_a_secret(name: str, before: str, spelled: str) -> bool:
    if name == "pass":
        return bool(_SECRET_PASS.search(before)) or (spelled == "PASS" and before.endswith("_"))
    if name.startswith("key") or name == "tokens":
        return bool(_SECRET_KEY.search(before))
    return name != "token" or not _PLAIN_TOKEN.search(before)


def _named_secrets(text: str, original: str) -> Iterator[tuple[int, int]]:
    for word, pattern in _SCHEMES:
        if word in text:
            yield from (match.span(1) for match in pattern.finditer(text))
    for word, pattern in _NAMED:
        position = text.find(word)
        while position >= 0:
            match = pattern.match(text, position)
            spans = list(_secrets_given(match, original)) if match else []
            yield from spans
            position = text.find(word, spans[-1][1] if spans else position + 1)


def _secrets_given(match: re.Match[str], original: str) -> Iterator[tuple[int, int]]:
    text, name = match.string, match["name"]
    before = text[max(0, match.start() - 24) : match.start()]
    if match["spaced"] and name.isascii() and not ("--" in before and _FLAG.search(before)):
        return
    if not _names_a_secret(name, before, original[slice(*match.span("name"))]):
        return
    if match["below"] and not match["list"] and not _LINE_END.match(text, match.end() + len(match["quote"] or "")):
        return
    if match["list"]:
        spans = [item.span(2) for item in _ITEM.finditer(text, *match.span("list"))]
    else:
        spans = [match.span("bare" if match["bare"] else "quoted" if match["quoted"] else "element")]
    yield from (span for span in spans if _is_secret(original[slice(*span)], match))


def _is_secret(value: str, match: re.Match[str]) -> bool:
    """Tells `password = "hunter2"` from `password = read_password()`."""
    name, bare = match["name"], bool(match["bare"])
    value = value.rstrip(".)") if bare else value
    if _PLACEHOLDER.fullmatch(value) or (bare and _CODE.match(value.lower())):
        return False
    is_flag = bool(match["spaced"]) and name.isascii()
    if is_flag and bare and (value.startswith("-") or value.lower() in (name, "flag", "option", "argument")):
        return False
    has_digit = any(map(str.isdigit, value))
    if name.startswith(("token", "key", "secret")):
        return len(value) >= (8 if has_digit else 20) and (has_digit or "_" not in value) and " " not in value
    if name == "pwd" and value.startswith("/"):
        return False
    if not bare or has_digit:
        return True
    is_setting = match.string[match.start("bare") - 1] == "=" and value.lower() != name
    return is_flag or is_setting or not (match["below"] or value.replace("_", "").isalpha())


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
        else:
            body = _KEY_BODY.match(text, end)
            if body:
                end += len(body[0].rstrip())
        yield start, end
        done = end


def _without(text: str, spans: Iterable[tuple[int, int]]) -> str:
    kept, done = [], 0
    for start, end in spans:
        if start >= done:
            kept += [text[done:start], MASK]
        done = max(done, end)
    return "".join([*kept, text[done:]])
