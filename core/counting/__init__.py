"""Holding a budget in the provider's tokens, which are not turnkeep's. `scale.py` has the theory."""
