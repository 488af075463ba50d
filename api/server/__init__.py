"""The daemon: turnkeep over HTTP."""
