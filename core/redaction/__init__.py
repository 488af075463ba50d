"""Taking a text out of all that is stored, and knowing it again without keeping it."""
