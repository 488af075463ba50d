"""Knowing a redacted text when an old message comes again, without keeping the text.

A host that resends its list, or retries an append, still has the old message. It must be masked in just the way that
the stored one was, or it would look like an edit, and bring the text back. So each redaction leaves a record:

- *Places*: for each string that held the text, its length, where the text lay, and the shape of the rest. A string that
  fits a place gives one candidate to test. Nearly none does, so most messages cost a look-up for each of their strings.
- *Hashes* of the text, one for each way in which it was escaped. They are salted, and made by scrypt.
- *Sieves*, for a reply. One that was under way during the redaction may repeat the text anywhere, and an scrypt at each
  of its characters would take far too long. A sieve has the text's length, which of four kinds of character it has, and
  one byte of a quick hash. Only a stretch that has all three is tested. Where the text is found, that becomes a place,
  so a list that is resent is never sifted.

Whoever has the record can test guesses, as with any means of knowing the text again. A sieve must make that cheaper,
since a list of guesses can be sifted as quickly as a reply: only one in 256 costs an scrypt. So sieves *expire*. They
last an hour, by when any reply that was under way has come, and then recovery takes them out of the store. Until then
every reply is sifted, since many come with no receipt to say what they answered. After it none is, and every guess
costs an scrypt.

The shape leaves out which letters and digits there were, so it gives no quicker test of another text redacted later.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from zlib import crc32

from msgspec.structs import replace

from turnkeep.core.formats import FORMATS
from turnkeep.core.messages.drafts import Draft
from turnkeep.core.messages.message import Message
from turnkeep.core.messages.parts import Part, Reasoning
from turnkeep.core.redaction.masker import Masker, strings_in
from turnkeep.core.store.records import Redaction
from turnkeep.core.values import Json

# Stands for a masked message's digest. The true one would be a quick test of a guess.
REDACTED = "redacted"

SIEVE_SECONDS = 3600

_WORD_CHARACTER = re.compile(r"\w")
_MAX_VERDICTS = 10_000
_KINDS = (r"\d", r"[^\W\d_]", r"\s", r"[^\w\s]|_")  # every character is of just one
_KIND_PATTERNS = [re.compile(kind) for kind in _KINDS]
_ENCODED = re.compile(r"(data:[\w/+.-]*;base64,)?[A-Za-z0-9_+/=-]{20000,}")  # longer than any text that is redacted


class Fingerprinter:
    """Makes the record of one redaction, from the values that held the text."""

    def __init__(self, masker: Masker, salt: str) -> None:
        self._masker = masker
        self._salt = salt
        self._forms: set[str] = set()
        self._places: set[tuple[int, int, int, int]] = set()

    def note(self, value: Any) -> None:
        for string in strings_in(value):
            for variant in {string, string.strip()}:
                found = self._masker.pattern.search(variant)
                if found:
                    self._forms.add(found[0])
                    self._places.add((len(variant), *found.span(), _shape(variant, *found.span())))

    def records(self, now: float) -> tuple[Redaction, ...]:
        """One, or none if nothing held the text."""
        if not self._forms:
            return ()
        forms = self._forms | {self._masker.plain}
        hashes = sorted(_hash(form, self._salt) for form in forms)
        sieves = sorted({(len(form), _kinds_in(form), _byte(form, self._salt)) for form in forms})
        return (Redaction(self._salt, tuple(hashes), tuple(sorted(self._places)), tuple(sieves), now + SIEVE_SECONDS),)


class Recogniser:
    """Masks, in what a host sends, the texts that a session has had redacted."""

    def __init__(self, redactions: Sequence[Redaction] = ()) -> None:
        self.redactions = redactions
        self._tests = [_Test(redaction) for redaction in redactions]

    def draft(self, draft: Draft) -> Draft:
        body = self.body(draft.body)
        if body == draft.body:
            return draft
        parts = FORMATS[draft.format].parse(body)[1]
        if signed_texts(parts) != signed_texts(draft.parts):
            bare = Message(0, "", draft.role, draft.format, body, 0, 0).without_reasoning()
            body, parts = bare.body, bare.parts
        return replace(draft, body=body, parts=parts, digest=REDACTED)

    def after_sifting(self, draft: Draft, now: float) -> "Recogniser":
        """One that also knows each place in this new message where a text lies. It is this one if there is no more."""
        body = draft.body
        redactions = []
        for test in self._tests:
            redaction, texts = test.sifted(body, now)
            redactions.append(redaction)
            for text in _in_order(texts):
                body = Masker(text).body(body)
        if redactions == list(self.redactions):
            return self
        return Recogniser(tuple(redactions))

    def body(self, body: Json) -> Json:
        masked: Json = self._masked(body, Masker.body)
        return masked

    def data(self, value: Any) -> Any:
        return self._masked(value, Masker.data)

    def _masked(self, value: Any, mask: Callable[[Masker, Any], Any]) -> Any:
        for test in self._tests:  # in order, since each was recorded on what the earlier ones had left
            for text in _in_order(test.texts_in(value)):
                value = mask(Masker(text), value)
        return value


class _Test:
    """One redaction's record, ready for use."""

    def __init__(self, redaction: Redaction) -> None:
        self._redaction = redaction
        self._verdicts: dict[bytes, bool] = {}  # by a quick hash of each candidate that has been tested
        self._places: dict[int, list[list[int]]] = defaultdict(list)
        for length, *place in redaction.places:
            self._places[length].append(place)

    def texts_in(self, value: Any) -> set[str]:
        texts = set()
        for string in strings_in(value):
            for variant in (string, string.strip()):
                for start, stop, shape in self._places.get(len(variant), ()):
                    if shape == _shape(variant, start, stop) and self._is_the_text(variant[start:stop]):
                        texts.add(variant[start:stop])
        return texts

    def sifted(self, value: Any, now: float) -> tuple[Redaction, set[str]]:
        """The record with the places that `value` adds, and the forms of the text that it holds."""
        if now >= self._redaction.sieves_until:
            return self._redaction, set()
        places = set(self._redaction.places)
        texts = set()
        for string in strings_in(value):
            for text in set(self._through_the_sieves(string)):
                if self._is_the_text(text):
                    texts.add(text)
                    places.update(_places_of(text, string))
        return replace(self._redaction, places=tuple(sorted(places))), texts

    def _through_the_sieves(self, string: str) -> Iterator[str]:
        if _ENCODED.fullmatch(string):
            return
        for length, kinds, byte in self._redaction.sieves:
            allowed = "|".join(kind for bit, kind in enumerate(_KINDS) if kinds & (1 << bit))
            for run in re.findall(f"(?:{allowed})++", string):
                for start in range(len(run) - length + 1):
                    stretch = run[start : start + length]
                    if _byte(stretch, self._redaction.salt) == byte and _kinds_in(stretch) == kinds:
                        yield stretch

    def _is_the_text(self, candidate: str) -> bool:
        key = hashlib.blake2b(candidate.encode(errors="surrogatepass"), digest_size=16).digest()
        if key not in self._verdicts:
            if len(self._verdicts) == _MAX_VERDICTS:
                self._verdicts.clear()
            self._verdicts[key] = _hash(candidate, self._redaction.salt) in self._redaction.hashes
        return self._verdicts[key]


def next_expiry(redactions: Sequence[Redaction]) -> float | None:
    """When the first of their sieves expires. None if they have none."""
    return min((redaction.sieves_until for redaction in redactions if redaction.sieves), default=None)


def without_expired_sieves(redactions: Sequence[Redaction], now: float) -> tuple[Redaction, ...]:
    return tuple(replace(one, sieves=()) if now >= one.sieves_until else one for one in redactions)


def signed_texts(parts: Sequence[Part]) -> list[str]:
    """The reasoning that a provider takes back only unchanged: that which is signed, or is an item of its own."""
    return [part.text for part in parts if type(part) is Reasoning and (part.signed or not part.path)]


def _in_order(texts: set[str]) -> list[str]:
    return sorted(texts, key=lambda text: (len(text), text))


def _places_of(text: str, string: str) -> Iterator[tuple[int, int, int, int]]:
    for variant in {string, string.strip()}:
        start = variant.find(text)
        if start >= 0:
            stop = start + len(text)
            yield len(variant), start, stop, _shape(variant, start, stop)


def _kinds_in(text: str) -> int:
    """A bit for each of `_KINDS`."""
    return sum(1 << bit for bit, pattern in enumerate(_KIND_PATTERNS) if pattern.search(text))


def _byte(text: str, salt: str) -> int:
    return hashlib.blake2b((salt + text).encode(errors="surrogatepass"), digest_size=1).digest()[0]


def _shape(string: str, start: int, stop: int) -> int:
    """Of what lies near the text: where its words begin and end, and its punctuation."""
    around = string[max(0, start - 200) : start] + string[stop : stop + 200]
    return crc32(_WORD_CHARACTER.sub("x", around).encode(errors="surrogatepass")) & 0xFFFF


def _hash(text: str, salt: str) -> str:
    return hashlib.scrypt(text.encode(errors="surrogatepass"), salt=salt.encode(), n=2**12, r=8, p=1, dklen=16).hex()
