"""Keeps an index in step with its sources while it is served."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from hybrid_retriever.retriever import HybridRetriever
from hybrid_retriever.service.metrics import ServiceMetrics
from hybrid_retriever.sync import sync

log = logging.getLogger(__name__)

PATIENCE = 5  # seconds for a sync to stop. One that is cut off loses nothing that it committed.


class _Stopped(BaseException):
    """No handler of a file's failure may catch it."""


@contextmanager
def kept_in_sync(
    retriever: HybridRetriever, seconds: float, metrics: ServiceMetrics
) -> Iterator[None]:
    """Sync at once, and again `seconds` after each, in a thread."""
    refresher = _Refresher(retriever, metrics)
    thread = threading.Thread(target=refresher.run, args=[seconds], name="sync", daemon=True)
    thread.start()
    try:
        yield
    finally:
        refresher.stopping.set()
        thread.join(PATIENCE)


class _Refresher:
    def __init__(self, retriever: HybridRetriever, metrics: ServiceMetrics) -> None:
        self.stopping = threading.Event()
        self._retriever = retriever
        self._metrics = metrics

    def run(self, seconds: float) -> None:
        told: list[str] = []
        with suppress(_Stopped):
            while not self.stopping.is_set():
                failures = self._sync()
                self._metrics.sync_failures.set(len(failures))
                for failure in sorted(set(failures).difference(told)):  # once, while it lasts
                    log.error("Sync failed: %s", failure)
                told = failures
                self.stopping.wait(seconds)

    def _sync(self) -> list[str]:
        """Returns what failed."""
        failures = []
        try:
            result = sync(self._retriever, wait=False, progress=self._stop_if_asked)
            failures += [f"{name}: {cause}" for name, cause in result.failed.items()]
            if result.added or result.updated or result.removed:
                counts = result.added, result.updated, result.removed
                log.info("Synced: %d added, %d updated, %d removed", *counts)
            elif not (result.files or failures):
                failures.append("the index has no files to sync; name some to the index command")
            self._retriever.catch_up(progress=self._stop_if_asked)
            self._metrics.last_sync.set_to_current_time()
        except Exception as error:  # searches go on, and the next round tries again
            failures.append(f"{type(error).__name__}: {error}")
        return failures

    def _stop_if_asked(self, *progress: int) -> None:
        if self.stopping.is_set():
            raise _Stopped
