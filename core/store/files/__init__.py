"""The store as a folder on a local disk. Every path and every file lock is in this package."""
