"""All that exists only for OpenViking's sake: its clients' recall routes, and reading its data directory."""
