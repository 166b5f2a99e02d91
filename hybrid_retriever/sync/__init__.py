"""Keeps an index in step with files and folders."""

from hybrid_retriever.sync.changes import SyncResult
from hybrid_retriever.sync.syncing import forget, sync

__all__ = ["SyncResult", "forget", "sync"]
