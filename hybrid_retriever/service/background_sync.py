"""Keeps an index in step with its sources while it is served."""

import functools
import logging
import threading
from collections.abc import Callable

from hybrid_retriever.retriever import HybridRetriever
from hybrid_retriever.service.metrics import ServiceMetrics
from hybrid_retriever.sync import sync

log = logging.getLogger(__name__)

STOP_SECONDS = 5  # to wait for a sync to stop. One that is cut off loses nothing that it committed.


class _Stopped(BaseException):
    """Not an `Exception`, so that sync does not report it as a file's failure."""


class BackgroundSync:
    """Inside its `with`, it syncs at once, and again `seconds` after each sync.

    Embedding has a thread of its own, so that no deletion or change of access waits for a model.
    """

    def __init__(
        self,
        retriever: HybridRetriever,
        seconds: float,
        metrics: ServiceMetrics,
        allow_deletes: bool = False,
    ) -> None:
        self._retriever = retriever
        self._sync_now = functools.partial(sync, retriever, allow_deletes=allow_deletes, wait=False)
        self._seconds = seconds
        self._metrics = metrics
        self._stopping = threading.Event()
        self._embedding_is_due = threading.Event()
        jobs = (self._keep_syncing, self._keep_embedding)
        self._threads = [threading.Thread(target=job, daemon=True) for job in jobs]
        self._notes: set[str] = set()  # of the last sync, which are not logged again
        self._failures: dict[str, set[str]] = {"Sync": set(), "Embedding": set()}
        metrics.sync_failures.set_function(lambda: sum(map(len, self._failures.values())))

    def __enter__(self) -> None:
        for thread in self._threads:
            thread.start()

    def __exit__(self, *error: object) -> None:
        self._stopping.set()
        self._embedding_is_due.set()
        for thread in self._threads:
            thread.join(STOP_SECONDS)

    def _keep_syncing(self) -> None:
        while not self._stopping.is_set():
            self._attempt("Sync", self._sync)
            self._embedding_is_due.set()
            self._stopping.wait(self._seconds)

    def _keep_embedding(self) -> None:
        while not self._stopping.is_set():
            self._embedding_is_due.wait()
            self._embedding_is_due.clear()
            self._attempt("Embedding", self._embed)

    def _attempt(self, name: str, job: Callable[[], set[str]]) -> None:
        """`job` returns what failed. Each failure is logged once, while it lasts."""
        try:
            self._stop_if_asked()
            failures = job()
        except _Stopped:
            return
        except Exception as error:  # searches go on, and the next round tries again
            failures = {f"{type(error).__name__}: {error}"}
        for failure in sorted(failures - self._failures[name]):
            log.error("%s failed: %s", name, failure)
        self._failures[name] = failures

    def _sync(self) -> set[str]:
        result = self._sync_now(progress=self._stop_if_asked)
        self._metrics.last_sync.set_to_current_time()
        notes = {f"{name}: {note}" for name in result.notes for note in result.notes[name]}
        for note in sorted(notes - self._notes):
            log.warning("%s", note)
        self._notes = notes
        counts = result.added, result.updated, result.removed
        if any(counts):
            log.info("Synced: %d added, %d updated, %d removed", *counts)
        elif not (result.files or result.failed):
            return {"the index has no files to sync; name some to the index command"}
        return {f"{name}: {cause}" for name, cause in result.failed.items()}

    def _embed(self) -> set[str]:
        self._retriever.catch_up(progress=self._stop_if_asked)
        return set()

    def _stop_if_asked(self, *progress: int) -> None:
        if self._stopping.is_set():
            raise _Stopped
