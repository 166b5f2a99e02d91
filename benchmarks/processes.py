"""Sections that need processes of their own. Pinning and private memory are Linux's."""

import functools
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks import worker
from benchmarks.collection import Collection
from benchmarks.results import OURS, Row
from benchmarks.timing import Systems, in_turns
from hybrid_retriever import HybridRetriever

COMMAND = Path(sysconfig.get_path("scripts")) / "hybrid-retriever"
ROUNDS = 3


def run(*command: object, **environment: str) -> subprocess.CompletedProcess[str]:
    words = list(map(str, command))
    done = subprocess.run(words, env=os.environ | environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(words)} failed:\n{done.stderr}")
    return done


@contextmanager
def serving(*options: str) -> Iterator[int]:
    """The `serve` command, on a free port. It fails if the service did, or logged a failure."""
    with tempfile.NamedTemporaryFile("w") as output:
        log = Path(output.name)
        with subprocess.Popen([COMMAND, "serve", "--port=0", *options], stderr=output) as process:
            try:
                while not (ready := re.search(r"Ready at .*:(\d+)\n", log.read_text())):
                    if process.poll() is not None:
                        raise RuntimeError(log.read_text())
                    time.sleep(0.1)
                yield int(ready[1])
            finally:
                process.terminate()
        if process.returncode or "failed" in log.read_text():
            raise RuntimeError(log.read_text())


def start(data: Collection) -> Iterator[Row]:
    """A search of the stored index from the command line, with warm caches; the median."""
    systems: Systems[str] = {
        OURS: functools.partial(run, COMMAND, "search", "--index", data.index, "--"),
        "import sentence_transformers": lambda _: run(
            sys.executable, "-c", "import sentence_transformers"
        ),
    }
    timed = in_turns(systems, list(data.queries().values())[:ROUNDS], warm_up=data.warm_up[:1])
    for name, times in timed.items():
        yield Row("command-line search", name, times.median_ms / 1000, "s")


def first_run(data: Collection) -> Iterator[Row]:
    """Index one file and search it, with the model downloaded but nothing compiled; then again."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "note.txt")
        file.write_text("The ferry leaves the harbour at noon.")
        caches = {"NUMBA_CACHE_DIR": f"{folder}/numba", "HYBRID_RETRIEVER_CACHE": f"{folder}/model"}

        def search(query: str) -> str:
            return run(COMMAND, "search", query, file, "--model", data.model, **caches).stderr

        (cold, warm), (said, _) = in_turns({OURS: search}, ["ferry leaves"] * 2)[OURS]
    yield Row("first run ever", OURS, cold, "s", f"says: {' '.join(said.split()) or 'nothing'}")
    yield Row("second run", OURS, warm, "s", f"so loading and compiling took {cold - warm:.1f} s")


def cores(data: Collection) -> Iterator[Row]:
    """Whole queries on two cores, against a process pinned to one; the best round."""
    queries = list(data.queries().values())
    with worker.started(data.index, 2) as two, worker.started(data.index, 1) as one:
        for way in (worker.search_many, worker.threads):
            systems = {OURS: functools.partial(two, way), "one core": functools.partial(one, way)}
            for name, times in in_turns(
                systems, [queries] * ROUNDS, warm_up=[data.warm_up]
            ).items():
                rate = len(queries) / min(times.seconds)
                case = f"two cores, {way.__name__}"
                yield Row(case, name, 1000 / rate, "ms", f"{rate:,.0f} queries/s")


def memory(data: Collection) -> Iterator[Row]:
    """Private memory of a new process after searching, with Python and the model in it."""
    with worker.started(data.index) as call:
        private = call(worker.private_bytes, list(data.queries().values()))
    with HybridRetriever(data.index) as retriever:
        info = retriever.info()
    yield Row("private memory", OURS, private / 1e6, "MB")
    yield Row(
        "private memory", "float32 vectors", info["passages"] * info["dimension"] * 4e-6, "MB"
    )
