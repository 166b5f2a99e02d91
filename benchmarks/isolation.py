"""What one token can do to another: python -m benchmarks.isolation FOLDER

An index of made-up documents in ten tenants, keywords only, is built in FOLDER and kept there. One
tenant searches at a steady rate, and each search is timed from when it was due. Another token sends
one kind of costly request after another, on more connections than it is allowed, and obeys
Retry-After. Before each kind the first tenant is timed alone. It fails if a 99th percentile is over
five times the usual one.
"""

import argparse
import asyncio
import itertools
import json
import multiprocessing
import os
import re
import secrets
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from benchmarks.processes import serving
from hybrid_retriever import HybridRetriever

Request: TypeAlias = tuple[str, dict[str, Any]]  # the path and the body

TENANTS, VOCABULARY, LENGTH = 10, 50_000, 20
RATE = 40  # searches a second
CONNECTIONS = 150  # more than a token's share of the queue
rng = np.random.default_rng(0)
WORDS = ["".join(word) for word in rng.choice(list("abcdefghilmnoprstu"), (VOCABULARY, 8))]


def text(length: int) -> str:
    """Words by Zipf's law."""
    return " ".join(WORDS[rank - 1] for rank in (VOCABULARY ** rng.random(length)).astype(int))


def search(**options: Any) -> Request:
    return "/search", {"query": text(3), **options}


def tool(name: str, **arguments: Any) -> Request:
    call = {"name": name, "arguments": arguments}
    return "/mcp", {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call}


def numbers(n: int) -> dict[str, Any]:
    return {"n": {"$in": [n, *range(135_000)]}}


# Each makes its nth request.
KINDS: dict[str, Callable[[int], Request]] = {
    "ordinary searches": lambda n: search(),
    "100 unknown keys": lambda n: search(filter={f"tags.{n}x{m}": 1 for m in range(100)}),
    "4 spellings of a key": lambda n: search(filter={" " * (4 * n + m) + "N": 1 for m in range(4)}),
    "100 ranges": lambda n: search(filter={"$or": [{"n": {"$gt": n + m}} for m in range(100)]}),
    "a filter of 1 MB": lambda n: search(filter=numbers(n)),
    "a history of 1 MB": lambda n: search(history=[text(1000)] * 100),
    "9 queries of 10,000 characters": lambda n: search(
        query=text(1000), phrasings=[text(1000) for _ in range(8)], k=100
    ),
    "9 queries of typos": lambda n: search(
        query=text(32).replace(" ", "qq "), phrasings=[text(32).replace(" ", "zz ")] * 8
    ),
    "8 common phrases": lambda n: search(phrases=[f"{WORDS[0]} {word}" for word in WORDS[:8]]),
    "the largest context": lambda n: ("/context", {"query": text(9), "max_tokens": 16_000}),
    "grep for every line": lambda n: ("/grep", {"pattern": r"\w+ ", "regex": True, "limit": 1000}),
    "grep for a huge expression": lambda n: ("/grep", {"pattern": rf"\w{{99}}{n}", "regex": True}),
    "all ids": lambda n: ("/ids", {}),
    "MCP's describe": lambda n: tool("describe"),
    "MCP's list": lambda n: tool("list", filter={"n": {"$gt": n}}),
    "MCP's suggestion of an id": lambda n: tool("get", id=f"{n}x"),
    "MCP's filter of 1 MB": lambda n: tool("search", query=text(3), filter=numbers(n)),
    "unread answers of 9 MB": lambda n: ("/get", {"id": "book"}),
}
WRITES: dict[str, Callable[[int], Request]] = {
    "small writes": lambda n: ("/add", {"documents": new_documents(1)}),
    "writes of 16 MB": lambda n: ("/add", {"documents": new_documents(65_000)}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--documents", type=int, default=1_000_000)
    parser.add_argument("--seconds", type=float, default=10, help="for each kind")
    parser.add_argument("--only", default="", help="a pattern for the kinds to run")
    parser.add_argument("--unscoped", action="store_true", help="the token sees all, and writes")
    given = parser.parse_args()
    with HybridRetriever(given.folder, model=None, language="english") as retriever:
        if not len(retriever):
            retriever.add(documents(given.documents))
        retriever.delete(filter={"tenant": TENANTS})  # what an earlier run wrote
    quiet, noisy, monitor = (secrets.token_hex() for _ in range(3))
    entries = [
        {"token": quiet, "scope": {"tenant": 1}},
        {"token": noisy, **({"write": True} if given.unscoped else {"scope": {"tenant": 0}})},
        {"token": monitor},
    ]
    kinds = filter(re.compile(given.only).search, KINDS | WRITES if given.unscoped else KINDS)
    usual: list[float] = []
    slowest = 0.0
    print("| The other token sends | Median, ms | 99th percentile, ms | Resident MB |")
    print("| --- | --- | --- | --- |")
    with tempfile.NamedTemporaryFile("w") as tokens:
        print(json.dumps(entries), file=tokens, flush=True)
        with serving(f"--index={given.folder}", f"--tokens={tokens.name}", "--writable") as port:
            timed_searches(port, quiet, 3)
            before = metric(port, monitor, "resident_memory_bytes")
            for kind in kinds:
                usual += timed_searches(port, quiet, given.seconds / 4)
                seconds, resident = timed_beside(kind, port, quiet, noisy, monitor, given.seconds)
                slowest = max(slowest, print_row(kind, seconds, resident))
    ratio = slowest / print_row("nothing", usual, before)
    print(f"\nAt worst, the 99th percentile is {ratio:.1f} times the usual one.")
    sys.exit(ratio > 5)


def print_row(kind: str, seconds: list[float], resident: float) -> float:
    """Returns the 99th percentile."""
    median, slow = 1000 * np.percentile(seconds, [50, 99])
    print(f"| {kind} | {median:.1f} | {slow:.0f} | {resident / 1e6:,.0f} |", flush=True)
    return float(slow)


def documents(count: int) -> Iterator[dict[str, Any]]:
    yield {"id": "book", "text": "A book.", "metadata": {"tenant": 0, "notes": "x" * 9_000_000}}
    for n in range(count - 1):
        metadata = {"tenant": n % TENANTS, "n": n, "tags": [WORDS[n % 7], WORDS[n % 11]]}
        yield {"id": n, "text": text(LENGTH), "metadata": metadata}


def new_documents(count: int) -> list[dict[str, Any]]:
    """They replace those of the last write, so that the index stays of one size."""
    metadata, common = {"tenant": TENANTS}, text(LENGTH - 1)
    return [
        {"id": f"new{n}", "text": f"{common} {WORDS[n % VOCABULARY]}", "metadata": metadata}
        for n in range(count)
    ]


def timed_beside(
    kind: str, port: int, quiet: str, noisy: str, monitor: str, duration: float
) -> tuple[list[float], float]:
    """The quiet token's seconds, and the service's resident bytes after its last search."""
    has_begun = multiprocessing.Event()
    sender = multiprocessing.Process(target=send_for_ever, args=(port, noisy, kind, has_begun))
    sender.start()
    try:
        has_begun.wait(60)
        seconds = timed_searches(port, quiet, duration)
        resident = metric(port, monitor, "resident_memory_bytes")
        if not sender.is_alive():
            raise RuntimeError(f"{kind} could not be sent")
    finally:
        sender.kill()
    while metric(port, monitor, "open_requests"):
        time.sleep(0.2)
    return seconds, resident


def timed_searches(port: int, token: str, duration: float) -> list[float]:
    idle: list[Any] = []

    async def timed(request: bytes, due: float) -> float:
        await asyncio.sleep(due - time.perf_counter())
        connection = idle.pop() if idle else await asyncio.open_connection("127.0.0.1", port)
        if (status := await exchange(*connection, request)) != 200:
            raise RuntimeError(f"the quiet tenant was refused with {status}")
        idle.append(connection)
        return time.perf_counter() - due

    async def run() -> list[float]:
        requests = [encoded(token, *search()) for _ in range(int(duration * RATE))]
        start = time.perf_counter() + 0.05
        return await asyncio.gather(*(timed(r, start + n / RATE) for n, r in enumerate(requests)))

    return asyncio.run(run())


def send_for_ever(port: int, token: str, kind: str, has_begun: Any) -> None:
    os.nice(19)  # it stands for another machine, but shares this one's cores
    prepared: list[bytes] = []  # more than any cache keeps
    while len(prepared) < 200 and sum(map(len, prepared)) < 50e6:
        prepared.append(encoded(token, *(KINDS | WRITES)[kind](len(prepared))))
    requests, unread = itertools.cycle(prepared), []
    has_begun.set()

    async def client() -> None:
        while True:
            with suppress(OSError, asyncio.IncompleteReadError):
                connection = await asyncio.open_connection("127.0.0.1", port)
                if "unread" in kind:
                    connection[1].write(next(requests))
                    unread.append(connection)
                    await asyncio.sleep(3)
                    continue
                while (status := await exchange(*connection, next(requests))) == 200:
                    pass
                if status != 503:
                    raise RuntimeError(f"{kind}: {status}")
                connection[1].close()
                await asyncio.sleep(1)  # as Retry-After asks

    async def run() -> None:
        await asyncio.gather(*(client() for _ in range(12 if "16 MB" in kind else CONNECTIONS)))

    asyncio.run(run())


def encoded(token: str, path: str, body: dict[str, Any]) -> bytes:
    data = json.dumps(body, separators=(",", ":"))
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\n"
    head += "Accept: application/json, text/event-stream\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(data)}\r\n\r\n{data}".encode()


async def exchange(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, request: bytes
) -> int:
    writer.write(request)
    headers = await reader.readuntil(b"\r\n\r\n")
    await reader.readexactly(int(headers.partition(b"content-length:")[2].split()[0]))
    return int(headers.split()[1])


def metric(port: int, token: str, name: str) -> float:
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/metrics", headers={"Authorization": f"Bearer {token}"})
        lines = connection.getresponse().read().decode().splitlines()
    return next(float(line.split()[1]) for line in lines if line.split()[0].endswith(name))


if __name__ == "__main__":
    main()
