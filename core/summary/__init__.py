"""Phase 2: from an archive to an overview, a checkpoint and memories. Start with `overview`, which has the theory.

quotes, choosing, cues     what the user said, and which of it stays when not all fits
mentions, rows, ledger     the identifiers, and the values that tell one from another
notes, outcomes            what the assistant reported, planned and called
handovers                  summaries that a provider or a client made itself
builtin                    the summariser that needs no model
prompt, proposal, llm      asking a model, and checking its answer
"""
