"""What can be done to a session. All but Phase 2 runs under the session's lock, on refreshed SessionFiles."""
