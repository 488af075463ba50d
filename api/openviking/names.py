"""The names of a session's files in OpenViking's data directory, which its clients also ask for by URI."""

LOG = "messages.jsonl"
META = ".meta.json"
OVERVIEW = ".overview.md"
