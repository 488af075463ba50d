"""Search over histories and memories: how text becomes terms, how the index follows the sessions, and ranking."""
