"""Many daemons, each with the users of some slots.

A shard's own volume says which slots it serves. HAProxy's map only guides requests there, so a wrong map can delay
a user but cannot give them a second history.
"""
