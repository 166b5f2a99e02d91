"""How soon a folder can be searched: python -m benchmarks.first_answer FOLDER [--beside CHECKOUT]

Each round starts a process, which commits the folder's text to a new index and answers one query.
It does not wait for the vectors. The model must be compiled already, so a first round is not timed.
OCR is hidden unless it is asked for: its pages are read after all other text can be searched.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

PROGRAM = """
import sys
from hybrid_retriever import HybridRetriever
from hybrid_retriever.sync import sync

index, folder, query, has_model = sys.argv[1:]
with HybridRetriever(index, **{} if has_model == "True" else {"model": None}) as retriever:
    sync(retriever, folder, wait=False)
    retriever.search(query)
    print(retriever.info()["passages"])
"""
HIDE_OCR = "import sys; sys.modules['rapidocr'] = None"  # as sitecustomize, so in workers too
OURS = "default model"


class System(NamedTuple):
    checkout: Path = Path(__file__).parents[1]
    has_model: bool = True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--query", default="how do I read a file line by line?")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--beside", type=Path, help="another version, in place of keywords only")
    parser.add_argument("--ocr", action="store_true", help="wait for OCR too, if it is installed")
    options = parser.parse_args()
    systems = {OURS: System()}
    if options.beside:
        systems[str(options.beside)] = System(options.beside.resolve())
    else:
        systems["keywords only"] = System(has_model=False)
    with tempfile.TemporaryDirectory() as small:
        Path(small, "note.txt").write_text("Read a file line by line with a loop.")
        for system in systems.values():
            first_answer(system, Path(small), options.query, options.ocr)
    rounds = [
        [
            first_answer(each, options.folder, options.query, options.ocr)
            for each in systems.values()
        ]
        for _ in range(options.rounds)
    ]
    ours, other = ([*map(median, zip(*each, strict=True))] for each in zip(*rounds, strict=True))
    for name, (seconds, processor, passages) in zip(systems, (ours, other), strict=True):
        print(f"{name}: {seconds:.1f} s ({processor:.1f} s of CPU), {passages:,.0f} passages")
    print(f"{OURS}: {other[0] / ours[0]:.2f}x as fast, on {ours[1] / other[1]:.2f}x the CPU")


def first_answer(system: System, folder: Path, query: str, ocr: bool) -> tuple[float, float, int]:
    """Seconds by the clock and of the processors, and how many passages there were."""
    with tempfile.TemporaryDirectory() as index, tempfile.TemporaryDirectory() as site:
        Path(site, "sitecustomize.py").write_text("" if ocr else HIDE_OCR)
        environment = os.environ | {"PYTHONPATH": f"{system.checkout}{os.pathsep}{site}"}
        command = [sys.executable, "-P", "-c", PROGRAM, index, folder, query, system.has_model]
        started, processor = time.perf_counter(), sum(os.times()[2:4])
        output = subprocess.check_output(list(map(str, command)), env=environment)
        return time.perf_counter() - started, sum(os.times()[2:4]) - processor, int(output)


if __name__ == "__main__":
    main()
