"""How soon a folder can be searched: python -m benchmarks.first_answer FOLDER

Each round starts a process, which commits the folder's text to a new index and answers one query.
It does not wait for the vectors. The model must be compiled already, so a first round is not timed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

PROGRAM = """
import sys
from hybrid_retriever import HybridRetriever
from hybrid_retriever.sync import sync

index, folder, query, kind = sys.argv[1:]
options = {"model": None} if kind == "keywords only" else {}
with HybridRetriever(index, **options) as retriever:
    sync(retriever, folder, wait=False)
    retriever.search(query)
    print(retriever.info()["passages"])
"""
KINDS = ("keywords only", "default model")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--query", default="how do I read a file line by line?")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as small:
        Path(small, "note.txt").write_text("Read a file line by line with a loop.")
        first_answer(Path(small), options.query, "default model")
    rounds = [
        [first_answer(options.folder, options.query, kind) for kind in KINDS]
        for _ in range(options.rounds)
    ]
    keywords, model = (
        [*map(median, zip(*each, strict=True))] for each in zip(*rounds, strict=True)
    )
    for kind, (seconds, processor, passages) in zip(KINDS, (keywords, model), strict=True):
        print(f"{kind}: {seconds:.1f} s ({processor:.1f} s of CPU), {passages:,.0f} passages")
    print(f"ratio: {model[0] / keywords[0]:.2f}x ({model[1] / keywords[1]:.2f}x of CPU)")


def first_answer(folder: Path, query: str, kind: str) -> tuple[float, float, int]:
    """Seconds by the clock and of the processor, and how many passages there were."""
    with tempfile.TemporaryDirectory() as index:
        started, processor = time.perf_counter(), sum(os.times()[2:4])
        command = [sys.executable, "-c", PROGRAM, index, str(folder), query, kind]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
        return time.perf_counter() - started, sum(os.times()[2:4]) - processor, int(output)


if __name__ == "__main__":
    main()
