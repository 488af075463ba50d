"""Looking after a whole store. Each of these is safe while other processes use it."""

from turnkeep.maintenance.backups import Backup, backup
from turnkeep.maintenance.idle import Collected, gc

__all__ = ["Backup", "Collected", "backup", "gc"]
