"""The three actors, their messages and their supervisor."""
