"""Imported by the fork server alone, so that its children start with the vocabulary loaded."""

import turnkeep.chaos.real.victims  # noqa: F401
from turnkeep.core.messages import tokens

tokens.load()
