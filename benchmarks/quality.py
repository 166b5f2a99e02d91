"""nDCG@10 on BEIR folders: each mode beside glue, or what each default technique adds."""

import argparse
import functools
import random
import re
import statistics
import string
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks.collection import Collection
from benchmarks.peers import Glue
from benchmarks.results import table
from benchmarks.timing import in_turns
from benchmarks.vectors import CachedEncoder, ExactEncoder
from hybrid_retriever import Encoder, HybridRetriever
from hybrid_retriever.dense.vectors import unit_vectors
from hybrid_retriever.models.encoders import SHORT_NAMES
from hybrid_retriever.settings import DEFAULT_MODEL

DEFAULTS = "hybrid"
MODES = {"sparse": {"mode": "sparse"}, "dense": {"mode": "dense"}, DEFAULTS: {}}
# Each turns one technique off, or sets it as others do.
SEARCH_ABLATIONS: dict[str, dict[str, Any]] = {
    "sparse, proximity=0": {"mode": "sparse", "proximity": 0},
    "sparse, title_weight=1": {"mode": "sparse", "title_weight": 1},
    "proximity=0": {"proximity": 0},
    "title_weight=1": {"title_weight": 1},
    "rrf_k=60": {"rrf_k": 60},
    "depth=10": {"depth": 10},
    "equal weights": {"weights": {"sparse": 1, "dense": 1}},
}
INDEX_ABLATIONS: dict[str, dict[str, Any]] = {
    'analyzer="plain"': {"analyzer": "plain"},
    "language=None": {"language": None},
}

Search = Callable[[str], list[str]]


def index_of(data: Collection, encoder: Encoder, **recipe: Any) -> HybridRetriever:
    retriever = HybridRetriever(model=encoder, **recipe)
    retriever.add(data.documents)
    return retriever


def searches(
    retriever: HybridRetriever, queries: Sequence[str], variants: Mapping[str, Mapping[str, Any]]
) -> dict[str, Search]:
    """Ways to search one index. The queries' vectors are made beforehand."""
    vectors = dict(zip(queries, retriever.embed(queries), strict=True))

    def search(options: Mapping[str, Any], query: str) -> list[str]:
        hits = retriever.search(query, embedding=vectors[query], unit="document", **options)
        return [hit.id for hit in hits]

    return {name: functools.partial(search, options) for name, options in variants.items()}


def glue(data: Collection, queries: Sequence[str], encoder: CachedEncoder) -> Search:
    """On our passages and our vectors, so that only the retrieval differs."""
    ids, _, texts, inputs = zip(*data.split(data.documents), strict=True)
    peer = Glue(texts, encoder.name, unit_vectors("", encoder.encode_documents(inputs), None))
    vectors = dict(zip(queries, encoder.encode_queries(queries), strict=True))
    return lambda query: [
        *dict.fromkeys(ids[row] for row in peer.search(query, 200, vectors[query]))
    ]


def mistyped(text: str, misspellings: Mapping[str, list[str]], dice: random.Random) -> str:
    """With a third of the long words misspelled as people do, or else with a slip of the hand."""

    def mistype(match: re.Match[str]) -> str:
        word = match[0]
        if dice.random() > 1 / 3:
            return word
        at, letter = dice.randrange(len(word) - 1), dice.choice(string.ascii_lowercase)
        one, next = word[at : at + 2]
        slips = [
            word[:at] + s + word[at + 2 :]
            for s in (next, next + one, letter + next, letter + one + next)
        ]
        return dice.choice(misspellings.get(word.lower(), slips))

    return re.sub(r"[A-Za-z]{6,}", mistype, text)


def read_misspellings(file: Path) -> dict[str, list[str]]:
    misspellings = defaultdict(list)
    for line in file.read_text("utf-8").splitlines():
        wrong, right = line.lower().split("\t")
        misspellings[right].append(wrong)
    return dict(misspellings)


def changes(
    data: Collection, retriever: HybridRetriever, given: argparse.Namespace
) -> Iterator[tuple[str, float]]:
    """What typos and the reranker do to hybrid search, each on a seeded sample of the queries."""

    def score(queries: Mapping[str, str], **options: Any) -> float:
        found = retriever.search_many(queries.values(), unit="document", **options)
        return data.ndcg(queries, ([hit.id for hit in hits] for hits in found))

    if given.typos:
        clean, dice, known = data.queries(), random.Random(0), read_misspellings(given.typos)
        typed = {id: mistyped(text, known, dice) for id, text in clean.items()}
        usual = score(clean)
        yield "typos, uncorrected", score(typed, typos=False) - usual
        yield "typos, corrected", score(typed) - usual
        yield "correcting clean queries", usual - score(clean, typos=False)
    if given.rerank:
        some = dict(islice(data.queries().items(), given.rerank))
        yield "rerank=True", score(some, rerank=True) - score(some)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    add = parser.add_argument
    add("folders", nargs="+", type=Path)
    add("--model", default=DEFAULT_MODEL, help="for glue too (default: %(default)s)")
    add("--queries", type=int, default=1200, metavar="N", help="the first N judged (default: 1200)")
    add("--ablate", action="store_true", help="also turn each default technique off")
    add("--exact", action="store_true", help="also use unquantised sentence-transformers vectors")
    add("--typos", type=Path, metavar="FILE", help="lines of a misspelling, a tab and its word")
    add("--rerank", type=int, default=0, metavar="N", help="also rerank N queries a collection")
    add("--no-glue", action="store_true")
    given = parser.parse_args(arguments)
    if unjudged := [folder for folder in given.folders if not (folder / "qrels").is_dir()]:
        parser.error(f"{unjudged[0]} has no qrels folder, and so no judgements")

    model = SHORT_NAMES.get(given.model, given.model)
    encoder = CachedEncoder(model)
    changed: defaultdict[str, list[float]] = defaultdict(list)
    scores: defaultdict[str, list[float]] = defaultdict(list)
    costs: defaultdict[str, list[float]] = defaultdict(list)
    for data in (Collection(folder, model) for folder in given.folders):
        queries = dict(islice(data.labels.queries.items(), given.queries))
        texts, retriever = list(queries.values()), index_of(data, encoder)
        systems = searches(retriever, texts, MODES | (SEARCH_ABLATIONS if given.ablate else {}))
        for name, recipe in INDEX_ABLATIONS.items() if given.ablate else ():
            systems |= searches(index_of(data, encoder, **recipe), texts, {name: {}})
        if given.exact:
            variants = {f"{mode}, exact": MODES[mode] for mode in ("dense", DEFAULTS)}
            systems |= searches(index_of(data, ExactEncoder(model)), texts, variants)
        if data.has("glue") and not given.no_glue:
            systems["glue"] = glue(data, texts, encoder)
        for name, timed in in_turns(systems, texts, warm_up=texts[:1], turn=25).items():
            scores[name].append(data.ndcg(queries, timed.results))
            costs[name].append(timed.median_ms)
        for name, change in changes(data, retriever, given):
            changed[name].append(change)

    def line(name: str) -> list[str]:
        return [name, *(f"{s:.3f}" for s in (*scores[name], statistics.mean(scores[name])))]

    def added_by_default(figures: Mapping[str, list[float]], name: str) -> float:
        baseline = "sparse" if name.startswith("sparse") else DEFAULTS
        return statistics.mean(figures[baseline]) - statistics.mean(figures[name])

    header = ["nDCG@10", *(folder.resolve().name for folder in given.folders), "mean"]
    ablations = [*SEARCH_ABLATIONS, *INDEX_ABLATIONS]
    print(f"{given.model} on {encoder.runtime}; at most {given.queries:,} queries a collection.\n")
    print(table(header, (line(name) for name in scores if name not in ablations)))
    if changed:
        rows = [
            [name, *(f"{c:+.3f}" for c in (*found, statistics.mean(found)))]
            for name, found in changed.items()
        ]
        print(table(["change", *header[1:]], rows))
    if given.ablate:
        print(f"A query costs {statistics.mean(costs[DEFAULTS]):.2f} ms, given its vector.\n")
        rows = [
            [
                *line(name),
                f"{added_by_default(scores, name):+.3f}",
                f"{added_by_default(costs, name):+.2f}",
            ]
            for name in ablations
        ]
        print(table([*header, "the default adds", "and costs, ms"], rows))


if __name__ == "__main__":
    main()
