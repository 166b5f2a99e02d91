"""A cluster on three Ray nodes, with delay, partitions and a killed node between them.

One thread queries and another writes throughout. The status is 1 if an answer differs from a single
index's, or an acknowledged write is lost. It needs Linux, iproute2 and user namespaces.
"""

import argparse
import itertools
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import ray

from benchmarks.namespaces import SANDBOX, Network, address
from benchmarks.results import figure, hardware, table
from benchmarks.timing import in_turns
from hybrid_retriever import Document, HybridRetriever
from hybrid_retriever.cluster import ClusterRetriever
from hybrid_retriever.cluster.layout import shard_of
from hybrid_retriever.errors import StorageError
from hybrid_retriever.evaluation.label_files import read_beir
from tests import local_ray

NODES = 3
DELAY = 0.005  # seconds, each way
TIMEOUT = 10  # the retriever's, so that outages outlast it
WRITTEN_IDS = 12  # few, so that a write that arrives late would overwrite a newer one
FIXED = {"set": "fixed"}  # the documents that are queried; the writes are to others
COLUMNS = ["right answers", "query errors", "wrong answers"]
COLUMNS += ["acknowledged writes", "write errors", "lost writes"]


class Workload:
    """Queries and writes, each checked. Any error but a `StorageError` ends the run."""

    def __init__(self, cluster: HybridRetriever, single: HybridRetriever, queries: list[str]):
        self._cluster, self._scope = cluster, cluster.scoped(FIXED)
        calls = [(name, query) for query in queries for name in ("search", "context")]
        self._expected = itertools.cycle([(n, q, getattr(single, n)(q)) for n, q in calls])
        self._versions = itertools.count()
        # What each id may hold: its last acknowledged write, or a later one that failed.
        self._possible: dict[str, set[str | None]] = {f"w{n}": {None} for n in range(WRITTEN_IDS)}
        self.errors: Counter[str] = Counter()

    def during(self, event: Callable[[], object]) -> list[str]:
        """A row of the table. It goes on after `event` until the cluster answers again."""
        self._counts: Counter[str] = Counter()
        self._longest_call = self._longest_outage = 0.0
        stop = threading.Event()
        with ThreadPoolExecutor() as pool:
            threads = [
                pool.submit(self._repeat, self._query, "query errors", stop),
                pool.submit(self._repeat, self._write, "write errors", stop),
            ]
            try:
                time.sleep(2)
                event()
                self._wait_for_recovery()
                time.sleep(10)
            finally:
                stop.set()
        for thread in threads:
            thread.result()
        self._counts["lost writes"] += sum(map(self._is_lost, self._possible))
        seconds = [f"{each:.1f} s" for each in (self._longest_call, self._longest_outage)]
        return [*(str(self._counts[name]) for name in COLUMNS), *seconds]

    def _wait_for_recovery(self) -> None:
        for _ in range(300 // TIMEOUT):
            with suppress(StorageError):
                self._cluster.count()
                return
        raise RuntimeError(f"the cluster has not recovered: {self.errors}")

    def _repeat(self, step: Callable[[], None], error_column: str, stop: threading.Event) -> None:
        last_success = time.monotonic()
        while not stop.is_set():
            start = time.monotonic()
            try:
                step()
                is_working = True
            except StorageError as error:
                is_working = False
                self._counts[error_column] += 1
                self.errors[str(error)] += 1
            now = time.monotonic()
            self._longest_call = max(self._longest_call, now - start)
            self._longest_outage = max(self._longest_outage, now - last_success)
            last_success = now if is_working else last_success
            time.sleep(0.05)

    def _query(self) -> None:
        name, query, expected = next(self._expected)
        is_right = getattr(self._scope, name)(query) == expected
        self._counts["right answers" if is_right else "wrong answers"] += 1

    def _write(self) -> None:
        """Every fifth write is a delete. The one before it on that id must still stand."""
        version = next(self._versions)
        id, text = f"w{version % WRITTEN_IDS}", f"version {version}" if version % 5 else None
        if len(self._possible[id]) == 1:  # after a failure, write again at once, as a user would
            self._counts["lost writes"] += self._is_lost(id)
        self._possible[id].add(text)
        self._cluster.add(Document(text, id)) if text else self._cluster.delete(id)
        self._possible[id] = {text}
        self._counts["acknowledged writes"] += 1

    def _is_lost(self, id: str) -> bool:
        document = self._cluster.get(id)
        return (document and document.text) not in self._possible[id]


def remote_shard(cluster: Any) -> tuple[int, int]:
    """A shard that is not on the head, and its node."""

    def own_node(shard: object) -> int:
        return list(map(address, range(NODES))).index(ray.util.get_node_ip_address())

    nodes = [link.read(own_node).result() for link in cluster.backend.links]
    return nodes.index(max(nodes)), max(nodes)


def partition(network: Network, cluster: Any, seconds: float) -> None:
    _, node = remote_shard(cluster)
    network.unplug(node)
    time.sleep(seconds)
    network.plug(node)


def kill(network: Network, cluster: Any) -> None:
    network.kill(remote_shard(cluster)[1])


def survives_a_late_write(network: Network, cluster: Any) -> bool:
    """A delete fails during a partition. TCP delivers it after another program's add of that id."""

    @ray.remote(num_cpus=0, resources={f"node:{address(0)}": 0.01})
    class OtherProgram:
        def add(self, id: str) -> None:
            cluster.add(Document("the newer write", id))

    shard, node = remote_shard(cluster)
    id = next(id for n in itertools.count() if shard_of(id := f"late{n}", NODES) == shard)
    other = OtherProgram.remote()
    ray.get(other.add.remote(id))
    hasty = ClusterRetriever(cluster.info()["path"], timeout=2.5)  # between TCP retries
    network.unplug(node)
    with suppress(StorageError):
        hasty.delete(id)
    network.plug(node)
    ray.get(other.add.remote(id))
    time.sleep(10)
    return id in cluster


def run(
    network: Network, documents: list[Document], queries: list[str], model: str, folder: Path
) -> bool:
    options: dict[str, Any] = {"model": model, "language": "english"}
    single, loader = HybridRetriever(**options), ClusterRetriever(folder, NODES, **options)
    for each in (single, loader):
        each.add(documents)
    cluster = ClusterRetriever(folder, timeout=TIMEOUT)

    vectors = dict(zip(queries, single.embed(queries), strict=True))
    rows = []
    for name, retriever, delay in [
        ("a single index", single, 0),
        ("3 nodes, no delay", cluster, 0),
        (f"3 nodes, {1000 * DELAY:g} ms each way", cluster, DELAY),
    ]:
        network.delay.value = delay
        search = {name: lambda query, r=retriever: r.search(query, embedding=vectors[query])}
        rows.append(
            [name, f"{figure(in_turns(search, queries * 3, warm_up=queries)[name].median_ms)} ms"]
        )
    print(table(["hybrid query with a ready vector", "median"], rows), flush=True)

    has_survived = survives_a_late_write(network, cluster)
    print(f"A write survives an older one that failed and arrives late: {has_survived}\n")

    workload = Workload(cluster, single, queries)
    events = {
        "delay alone": partial(time.sleep, 10),
        "a node is cut off for 5 s": partial(partition, network, cluster, 5),
        "a node is cut off for 15 s": partial(partition, network, cluster, 15),
        "a node is cut off for 90 s": partial(partition, network, cluster, 90),
        "a node is killed": partial(kill, network, cluster),
    }
    rows = []
    for name, event in events.items():
        rows.append([name, *workload.during(event)])
        print(*rows[-1], file=sys.stderr)
        for node in range(1, NODES):
            if not network.is_alive(node):  # Ray never takes such a node back
                network.kill(node)
                network.plug(node)
                network.start_node(node)
    print(table(["event", *COLUMNS, "longest call", "longest outage"], rows))
    print(table(["error", "times"], ([e, str(n)] for e, n in workload.errors.most_common())))
    faults = [1 + COLUMNS.index(name) for name in ("wrong answers", "lost writes")]
    return has_survived and all(row[column] == "0" for row in rows for column in faults)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.network", description=__doc__)
    parser.add_argument("folder", type=Path, help="a BEIR folder")
    parser.add_argument("--model", default="english", help="(default: %(default)s)")
    parser.add_argument("--documents", type=int, default=300, help="(default: %(default)s)")
    given = parser.parse_args()
    if not local_ray.is_isolated():
        HybridRetriever(model=given.model).add("Downloads the model while there is a network.")
        command = [*SANDBOX, sys.executable, "-m", "benchmarks.network", *sys.argv[1:]]
        return int(local_ray.run_isolated(command).returncode)

    collection = read_beir(given.folder)
    documents = [
        Document(each.text, each.id, each.title, FIXED)
        for each in itertools.islice(collection.documents, given.documents)
    ]
    print(f"{hardware()}\n{given.model}, {len(documents):,} documents\n")
    network = Network(NODES)
    with tempfile.TemporaryDirectory() as folder, network.running_ray():
        queries = list(collection.queries.values())[:30]
        return 0 if run(network, documents, queries, given.model, Path(folder)) else 1


if __name__ == "__main__":
    sys.exit(main())
