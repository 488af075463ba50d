"""Phase 2: from an archive to an overview, a checkpoint and memories."""
