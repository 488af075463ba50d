"""The three actors, and what carries messages to them. Start at `session`, then `archive`, then `recovery`."""
