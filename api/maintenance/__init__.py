"""Looking after a whole store. Each of these is safe while other processes use it."""

from turnkeep.maintenance.backups import Backup, backup
from turnkeep.maintenance.checkup import Finding, Report, doctor
from turnkeep.maintenance.collection import Collected, gc
from turnkeep.maintenance.copying import Copy, NotCopied, copy
from turnkeep.maintenance.exporting import export

__all__ = ["Backup", "Collected", "Copy", "Finding", "NotCopied", "Report", "backup", "copy", "doctor", "export", "gc"]
