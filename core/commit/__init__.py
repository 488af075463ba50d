"""The rules of Phase 1: when to commit, what stays live, how the rest is cut up, and what is stored aside."""
