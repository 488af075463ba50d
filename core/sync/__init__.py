"""Lining a host's list of messages up with a session. Read `normal_form`, `align`, `opening`, then `branches`."""
