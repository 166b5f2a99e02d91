"""What the service counts. No label holds a token, a query or anything of a document."""

from collections.abc import Mapping
from functools import cache, partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

NAMESPACE = "hybrid_retriever"
BUCKETS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, *Histogram.DEFAULT_BUCKETS)


class ServiceMetrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        gauge = partial(Gauge, namespace=NAMESPACE, registry=registry)
        counter = partial(Counter, namespace=NAMESPACE, registry=registry)
        histogram = partial(Histogram, namespace=NAMESPACE, registry=registry, buckets=BUCKETS)
        requests = counter("requests", "Requests answered.", ["path", "status"])
        seconds = histogram("request_seconds", "From arrival to answer.", ["path"])
        stages = histogram("stage_seconds", "A request's time in each stage.", ["stage"])
        self._requests = cache(requests.labels)  # which is slow to do eight times a request
        self._seconds, self._stages = cache(seconds.labels), cache(stages.labels)
        self.open_requests = gauge("open_requests", "Requests that are running or queued.")
        self.documents = gauge("documents", "Documents in the index.")
        self.pending = gauge("pending_passages", "Passages that wait for their vectors.")
        self.last_sync = gauge("last_sync_timestamp_seconds", "When a sync last ran to its end.")
        self.sync_failures = gauge("sync_failures", "Failures of the last sync and embedding.")

    def record(self, path: str, status: int, seconds: float, stages: Mapping[str, float]) -> None:
        self._requests(path, status).inc()
        self._seconds(path).observe(seconds)
        for stage, spent in stages.items():
            self._stages(stage).observe(spent)
