"""Compiles every numba kernel, by building and searching small synthetic indexes.

numba compiles a kernel again for each set of argument types, and those depend on a segment's size.
"""

import logging
import os
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from hybrid_retriever.dense.scan import SCANS_UNSKETCHED, SKETCH_FROM
from hybrid_retriever.documents import Document
from hybrid_retriever.jit import ANY_PROCESSOR, KernelCache
from hybrid_retriever.parallel import map_threads
from hybrid_retriever.processes import call_in_child
from hybrid_retriever.retriever import HybridRetriever
from hybrid_retriever.sparse.index import BM25Index
from hybrid_retriever.store import files

DOCUMENTS = SKETCH_FROM + 100
# Each pair of a word's count and a passage's length is a code, and these are too many for 16 bits.
MANY_WORDS = (1 << 16) // DOCUMENTS + 1
DIMENSION = 8
QUERIES = ["harbour library", "harbuor libary", "close_harb", "branch", "notes vs harbour"]


def precompile() -> None:
    """For this processor and for any. numba compiles for only one in each process."""
    portable = {"NUMBA_CPU_NAME": ANY_PROCESSOR, "NUMBA_CPU_FEATURES": ""}
    is_portable = os.environ.get("NUMBA_CPU_NAME") == ANY_PROCESSOR
    targets = [portable] if is_portable else [portable, {}]
    map_threads(lambda target: call_in_child(compile_in_child, **target), targets)


def compile_in_child() -> None:
    logging.getLogger("hybrid_retriever.jit").disabled = True  # the command prints its own note
    KernelCache.is_preparing = True
    run_every_kernel()


def run_every_kernel() -> None:
    """For a process of its own. The second index's files are mapped, as large ones are."""
    for words, read_whole_up_to in ((1, files.READ_WHOLE_UP_TO), (MANY_WORDS, 0)):
        files.READ_WHOLE_UP_TO = read_whole_up_to
        with (
            tempfile.TemporaryDirectory() as folder,
            HybridRetriever(folder, model=None, language="english") as retriever,
        ):
            retriever.add(_documents(words))
            _read(retriever, np.ones(DIMENSION))
        index = BM25Index()
        index.add(document.text for document in _documents(words))
        index.search_many(QUERIES)
        index.search(QUERIES[0])


def _documents(words: int) -> Iterator[Document]:
    random = np.random.default_rng(0)
    counted = "".join(f"w{count} " * count for count in range(1, words + 1))
    for number in range(DOCUMENTS):
        text = f"harbour library close_harbour_gate branchline {counted}{'x1 ' * number}"
        yield Document(text, str(number), "Notes", {"number": number}, random.random(DIMENSION))
    yield Document("A document of\ftwo passages.", "pages")


def _read(retriever: HybridRetriever, vector: Any) -> None:
    for _ in range(SCANS_UNSKETCHED + 1):
        retriever.search("", mode="dense", embedding=vector)
    for filter in (None, {"number": {"$gt": 0}}):
        options: Any = {"filter": filter, "embedding": vector}
        for query in QUERIES:
            retriever.search(query, **options)
        retriever.search(QUERIES[0], phrases=QUERIES[0], diversity=0.5, **options)
        retriever.search(QUERIES[0], max_per_document=1, **options)
        retriever.search_many(QUERIES, filter=filter, mode="sparse")
        retriever.context(QUERIES[0], neighbours=1, **options)
        retriever.explain(QUERIES[0], "1", **options)
        retriever.grep(QUERIES[0], filter)
