"""Time `grep` beside ripgrep on the same text: python -m benchmarks.grep BEIR_FOLDER"""

import argparse
import json
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import cycle, islice
from pathlib import Path

from benchmarks.timing import in_turns
from hybrid_retriever import Document, HybridRetriever
from hybrid_retriever.text.display import text_table

PASSAGES_IN_FILE = 10
ROUNDS = 15  # the best of these is reported
CASES = [  # the pattern, and its flags in ripgrep
    ("prednisone", ["-F"]),
    ("insulin", ["-F"]),
    ("insulin", ["-F", "-i"]),
    ("the", ["-F"]),
    (r"IL-\d+ (levels|production)", []),
]


def measure(texts: Sequence[str], folder: Path) -> Iterator[list[object]]:
    """Each text is one passage here. ripgrep gets them as files, and as one file, its best case."""
    (folder / "files").mkdir()
    for first in range(0, len(texts), PASSAGES_IN_FILE):
        lines = "\n".join(texts[first : first + PASSAGES_IN_FILE])
        (folder / "files" / f"{first}.txt").write_text(lines + "\n", "utf-8")
    (folder / "all.txt").write_text("\n".join(texts) + "\n", "utf-8")
    with HybridRetriever(folder / "index", model=None, language="english") as retriever:
        retriever.add(Document(text, str(number)) for number, text in enumerate(texts))

    def ours(pattern: str, flags: list[str], _: int) -> int:
        return retriever.grep(pattern, regex="-F" not in flags, ignore_case="-i" in flags).total

    def ripgrep(name: str, pattern: str, flags: list[str], _: int) -> int:
        command = ["rg", "--count", "--no-filename", *flags, pattern, str(folder / name)]
        return sum(map(int, subprocess.run(command, capture_output=True).stdout.split()))

    with HybridRetriever(folder / "index") as retriever:
        started = time.perf_counter()
        retriever.grep("first")
        yield [len(texts), "the first call", "", 1000 * (time.perf_counter() - started), "", ""]
        for case in CASES:
            theirs = {name: partial(ripgrep, name, *case) for name in ("files", "all.txt")}
            timed = in_turns({"ours": partial(ours, *case), **theirs}, range(ROUNDS), warm_up=[0])
            [total] = {total for each in timed.values() for total in each.results}  # all agree
            name = " ".join([*case[1], case[0]])
            yield [len(texts), name, total, *(1000 * min(t.seconds) for t in timed.values())]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1_000, 100_000])
    given = parser.parse_args(arguments)
    with (given.folder / "corpus.jsonl").open(encoding="utf-8") as lines:
        texts = [json.loads(line)["text"][:800].replace(". ", ".\n") for line in lines]
    warm = HybridRetriever(model=None)  # loads the kernels, which a search has usually done
    warm.add("first")
    warm.grep("first")
    rows = []
    for size in given.sizes:
        with tempfile.TemporaryDirectory() as folder:
            rows += measure(list(islice(cycle(texts), size)), Path(folder))
    print(text_table(["passages", "pattern", "lines", "grep ms", "rg ms", "rg one file ms"], rows))


if __name__ == "__main__":
    main()
