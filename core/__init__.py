"""Rules and storage. Nothing here starts a thread."""
