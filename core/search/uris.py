"""The URIs of messages and memories."""

from urllib.parse import quote, unquote

from turnkeep.core.keys import SessionKey, archive_id

# OpenViking's clients look for memories in these folders.
CATEGORIES = {"fact": "entities", "event": "events", "preference": "preferences"}


def of_message(key: SessionKey, message_id: str) -> str:
    return f"{key.uri}/messages/{quote(message_id, safe='')}"


def of_memory(key: SessionKey, type: str, archive: int, position: int) -> str:
    name = f"{quote(key.id, safe='')}.{archive_id(archive)}.{position + 1}.md"
    return f"viking://user/{key.user}/memories/{category(type)}/{name}"


def category(memory_type: str) -> str:
    return CATEGORIES.get(memory_type, "entities")


def session_of_memory(name: str) -> str:
    return unquote(name.rsplit(".", 3)[0])
