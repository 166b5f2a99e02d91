"""The service under load, during a sync: python -m benchmarks.service BEIR_FOLDER

Two tenants' documents are files, which are edited throughout and kept in sync. Clients on loopback
search with the two tenants' tokens, and every answer is checked. `search_many` then gets the same
queries and scopes, under the same edits and sync. It fails on any error or leak.

An answer has each hit's matches and snippet, which `search_many` finds only when they are read. So
the service is also timed with `"highlight": false`.
"""

import argparse
import asyncio
import itertools
import json
import secrets
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from pydantic_core import from_json

from benchmarks.collection import Collection
from benchmarks.processes import serving
from hybrid_retriever import HybridRetriever
from hybrid_retriever.service.background_sync import BackgroundSync
from hybrid_retriever.service.metrics import ServiceMetrics
from hybrid_retriever.sync import sync

TENANTS = ("acme", "bolt")
SYNC_EVERY = 1  # seconds
EDITS_A_SECOND = 2
EDITED = "editedduringtherun"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="english", help="or none")
    parser.add_argument("--documents", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=60, help="for each of the three")
    given = parser.parse_args()
    collection = Collection(given.folder)
    queries = list(collection.queries().values())
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        files = build(work, collection.texts[: given.documents], given.model)
        tokens = {tenant: secrets.token_urlsafe() for tenant in TENANTS}
        entries = [{"token": tokens[tenant], "scope": {"tenant": tenant}} for tenant in TENANTS]
        (work / "tokens.json").write_text(json.dumps(entries))
        words = ["--index", f"{work}/kb", "--tokens", f"{work}/tokens.json"]
        with serving(*words, f"--sync-every={SYNC_EVERY}") as port, editing(files, f"{EDITED}a"):
            loads = [Load(port, queries, given.seconds, highlight) for highlight in (False, True)]
            rates = [asyncio.run(load.run(tokens, given.clients)) for load in loads]
            served_edits = edits_seen(work, f"{EDITED}a")
        with editing(files, f"{EDITED}b"):
            direct = search_many_rate(work, queries, given.seconds)
            direct_edits = edits_seen(work, f"{EDITED}b")
    print(f"search_many: {direct:.0f} queries/s, with {direct_edits} edits synced")
    print(f"service, to {given.clients} clients, with {served_edits} edits synced in both runs:")
    for load, rate in zip(loads, rates, strict=True):
        median, slow = 1000 * np.percentile(load.seconds, [50, 99])
        print(
            f"  highlight={load.highlight}: {rate:.0f} queries/s, ratio {rate / direct:.0%}; "
            f"median {median:.0f} ms, 99th percentile {slow:.0f} ms; faults: {dict(load.faults)}"
        )
    sys.exit(any(load.faults for load in loads))


def build(work: Path, texts: list[str], model: str) -> list[Path]:
    files = [work / TENANTS[number % 2] / f"{number}.txt" for number in range(len(texts))]
    for file, text in zip(files, texts, strict=True):
        file.parent.mkdir(exist_ok=True)
        file.write_text(text, "utf-8")
    with HybridRetriever(work / "kb", model=None if model == "none" else model) as retriever:
        for tenant in TENANTS:
            sync(retriever, work / tenant, metadata={"tenant": tenant})
    return files


@contextmanager
def editing(files: list[Path], word: str) -> Iterator[None]:
    def edit() -> None:
        for file in itertools.cycle(files):
            if stop.wait(1 / EDITS_A_SECOND):
                return
            file.write_text(f"{word} {file.read_text('utf-8')}", "utf-8")

    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        editor = pool.submit(edit)
        try:
            yield
        finally:
            stop.set()
        editor.result()


def edits_seen(work: Path, word: str) -> int:
    """A rate that was won by starving the sync would show here."""
    with HybridRetriever(work / "kb") as retriever:
        return len(retriever.search(word, 10_000, mode="sparse", unit="document", typos=False))


class Load:
    """Plain sockets, since the clients share the service's cores."""

    def __init__(self, port: int, queries: list[str], seconds: float, highlight: bool) -> None:
        self.highlight = highlight
        self.seconds: list[float] = []
        self.faults: Counter[str] = Counter()
        self._port = port
        self._queries = queries
        self._duration = seconds

    async def run(self, tokens: dict[str, str], clients: int) -> float:
        """Returns the answers a second."""
        started = time.perf_counter()
        end, turns = started + self._duration, itertools.cycle(tokens.items())
        bodies = {tenant: itertools.cycle(self._queries) for tenant in tokens}
        chosen = itertools.islice(turns, clients)
        await asyncio.gather(*(self._client(*each, bodies[each[0]], end) for each in chosen))
        return len(self.seconds) / (time.perf_counter() - started)

    async def _client(self, tenant: str, token: str, queries: Iterator[str], end: float) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        head = f"POST /search HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\n"
        head += "Content-Type: application/json\r\nContent-Length: "
        while (started := time.perf_counter()) < end:
            body = json.dumps({"query": next(queries), "k": 10, "highlight": self.highlight})
            writer.write(f"{head}{len(body)}\r\n\r\n{body}".encode())
            headers = await reader.readuntil(b"\r\n\r\n")
            size = headers.partition(b"content-length:")[2].split()[0]
            reply = from_json(await reader.readexactly(int(size)))
            self.seconds.append(time.perf_counter() - started)
            if (status := headers.split()[1].decode()) != "200":
                self.faults[status] += 1
            elif not reply["hits"]:
                self.faults["no hits"] += 1
            elif not all(hit["id"].startswith(f"{tenant}/") for hit in reply["hits"]):
                self.faults["leak"] += 1
        writer.close()


def search_many_rate(work: Path, queries: list[str], seconds: float) -> float:
    with HybridRetriever(work / "kb") as retriever:
        scopes = itertools.cycle([retriever.scoped({"tenant": tenant}) for tenant in TENANTS])
        next(scopes).search_many(queries[:20])
        with BackgroundSync(retriever, SYNC_EVERY, ServiceMetrics()):
            started, count = time.perf_counter(), 0
            while time.perf_counter() < started + seconds:
                count += len(next(scopes).search_many(queries, 10))
            return count / (time.perf_counter() - started)


if __name__ == "__main__":
    main()
