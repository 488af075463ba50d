import copy
import json
import random

import pytest
from msgspec.structs import replace

from support import provider_rules
from support.conversations import PIXELS, SECRET, WRITERS, untidy
from support.rendering import by_unit, parsed, request
from turnkeep.core.errors import InvalidArgument
from turnkeep.core.formats import FORMATS, repair
from turnkeep.core.messages.parts import Call, Extra, Media, Opaque, Reasoning, Result, Text, message_tokens

PROVIDERS = ["openai", "responses", "anthropic"]
SEEDS = range(40)


def conversation(format, rng):
    hello = {"parts": [{"type": "text", "text": "Hi"}]} if format == "native" else {"content": "Hi"}
    return [{"role": "user", **hello}, *untidy(format, rng)]


def shortened(message):
    def cut(part):
        match part:
            case Text() | Opaque():
                return replace(part, text=part.text[:5] + "[cut]")
            case Call():
                return replace(part, arguments='{"cut":1}')
            case Result():
                return replace(part, text="[cut]", slots=(), attachments=())
            case Media():
                return Text("[cut]")

    message = message.without_extras()
    parts = tuple(cut(part) for part in message.parts if type(part) not in (Reasoning, Extra))
    return replace(message, shortened=True, tokens=message_tokens(parts)).with_parts(parts)


def disturbed(messages, rng):
    """As a context may hold them: some cut short, and some without their reasoning."""
    changes = [shortened, lambda message: message.without_reasoning(), lambda message: message]
    return [rng.choices(changes, [1, 1, 4])[0](message) for message in messages]


@pytest.mark.parametrize("target", PROVIDERS)
@pytest.mark.parametrize("source", WRITERS)
def test_any_conversation_renders_valid_and_within_its_stored_cost(source, target):
    for seed in SEEDS:
        rng = random.Random(seed)
        bodies = conversation(source, rng)
        before = copy.deepcopy(bodies)
        messages = disturbed(parsed(source, bodies), rng)
        pristine = rng.choice([False, True])
        for unit, rendered in by_unit(messages, target, pristine):
            assert provider_rules.count_tokens(target, rendered) <= unit.cost, (seed, rendered)
        system, sent = request(messages, target, pristine)
        provider_rules.check(target, sent, system)
        assert source == target or SECRET not in json.dumps(sent), seed
        assert bodies == before


@pytest.mark.parametrize("source", WRITERS)
def test_encoded_media_is_never_text(source):
    for seed in SEEDS:
        for message in parsed(source, conversation(source, random.Random(seed))):
            parts = [*message.parts, *(extra for result in message.results for extra in result.attachments)]
            assert not any(PIXELS[:50] in getattr(part, "text", "") for part in parts)


@pytest.mark.parametrize("source", WRITERS)
def test_a_message_without_reasoning_holds_none_and_all_else(source):
    for seed in SEEDS:
        for message in parsed(source, conversation(source, random.Random(seed))):
            bare = message.without_reasoning()
            assert SECRET not in json.dumps(bare.body)
            assert (bare.text, bare.calls) == (message.text, message.calls)


@pytest.mark.parametrize("target", WRITERS)
@pytest.mark.parametrize("source", WRITERS)
def test_conversion_keeps_every_call_and_result(source, target):
    for seed in SEEDS:
        messages = parsed(source, conversation(source, random.Random(seed)))
        again = parsed(
            target, [body for message in messages for body in repair.converted_all([message], FORMATS[target])]
        )
        assert [c.id for m in again for c in m.calls] == [c.id for m in messages for c in m.calls]
        results = [[result for message in side for result in message.results] for side in (messages, again)]
        for old, new in zip(*results, strict=True):
            assert old.id == new.id
            assert old.text.strip() in new.text


@pytest.mark.parametrize("format", WRITERS)
def test_a_damaged_message_is_refused_with_a_typed_error_or_still_renders(format):
    def places(value):
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            yield value, key
            yield from places(value[key])

    refused = 0
    for seed in range(len(SEEDS) * 10):
        rng = random.Random(seed)
        bodies = json.loads(json.dumps(untidy(format, rng, steps=3) or conversation(format, rng)))
        holder, key = rng.choice([place for body in bodies for place in places(body)])
        holder[key] = rng.choice([None, 1, "", "x", [], {}, [1], [{}], {"type": []}, True])
        if rng.random() < 0.2:
            del holder[key]
        try:
            messages = parsed(format, bodies)
        except InvalidArgument:
            refused += 1
            continue
        for target in PROVIDERS:
            request(disturbed(messages, rng), target)
    assert 0 < refused < len(SEEDS) * 10
