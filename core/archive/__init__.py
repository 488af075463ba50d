"""The rules of an archive's life: its states, what the newest overview covers, and when a call is tried again."""
