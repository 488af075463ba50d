"""The URIs of messages and memories."""

from urllib.parse import quote

from turnkeep.core.store.layout import SessionKey, archive_id


def of_message(key: SessionKey, message_id: str) -> str:
    return f"{key.uri}/messages/{quote(message_id, safe='')}"


def of_memory(key: SessionKey, archive: int, position: int) -> str:
    return f"viking://user/{key.user}/memories/{quote(key.id, safe='')}/{archive_id(archive)}-{position + 1}.md"
