"""What can be done to a session. Each function runs under the session's lock, on freshly refreshed SessionFiles."""
