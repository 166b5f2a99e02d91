"""Time this package and its peers, in turns, on a BEIR folder or a folder of files."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from benchmarks import legs, processes, whole
from benchmarks.collection import PEERS, Collection
from benchmarks.results import Results, comparison, hardware
from hybrid_retriever.models.encoders import SHORT_NAMES

SECTIONS = {
    section.__name__.replace("_", "-"): section
    for section in (
        whole.build,
        whole.engine,
        whole.query,
        whole.indexing,
        whole.filters,
        legs.bm25,
        legs.dense,
        processes.start,
        processes.first_run,
        processes.cores,
        processes.memory,
    )
}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("folder", type=Path)
    add("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS), help="sections to run")
    add("--without", nargs="+", choices=PEERS, default=[], help="peers to leave out")
    add("--model", default=Collection.model, help="for every system (default: %(default)s)")
    for name, default, meaning in [
        ("--sample", Collection.sample, "documents to embed; other vectors are derived"),
        ("--queries", Collection.most_queries, "most queries in a case"),
        ("--indexed", Collection.most_indexed, "passages in the timed indexing job"),
    ]:
        add(name, type=int, default=default, metavar="N", help=f"{meaning} (default: {default})")
    add("--json", type=Path, help="where results go; other sections in it stay (default: cache)")
    given = parser.parse_args(arguments)
    if not any((given.folder / name).is_file() for name in ("corpus.jsonl", "questions.jsonl")):
        parser.error(f"{given.folder} has no corpus.jsonl, nor files/ with questions.jsonl")
    if min(given.sample, given.queries, given.indexed) < 2:
        parser.error("--sample, --queries and --indexed must be at least 2")

    model = SHORT_NAMES.get(given.model, given.model)
    data = Collection(
        given.folder, model, given.sample, given.queries, given.indexed, given.without
    )
    embedded = min(data.sample, data.size)
    results = Results(data.folder.resolve().name, data.size, data.model, embedded, hardware())
    file = given.json or data.cache.with_name(f"{data.cache.name}.json")
    if file.exists():
        if (earlier := Results.load(file)).heading() != results.heading():
            parser.error(f"{file} is of another corpus, model, sample or machine; choose a --json")
        results = earlier
    print(results.heading())
    if absent := [peer for peer in PEERS if not data.has(peer)]:
        print(f"Left out, or not installed: {', '.join(absent)}.\n")
    for name in given.only:
        rows = results.sections[name] = list(SECTIONS[name](data))
        results.save(file)
        print(f"### {name}\n\n{SECTIONS[name].__doc__}\n\n{comparison(rows)}", flush=True)
    print(f"Results: {file}")


if __name__ == "__main__":
    main()
