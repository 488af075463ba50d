"""turnkeep: the conversation store for LLM agents that never loses a message."""
