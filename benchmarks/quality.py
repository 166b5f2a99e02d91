"""nDCG@10 on BEIR folders: each mode beside glue, or what each default technique adds."""

import argparse
import functools
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks.collection import Collection
from benchmarks.peers import Glue
from benchmarks.results import table
from benchmarks.timing import in_turns
from benchmarks.vectors import MINILM, CachedEncoder, ExactEncoder, plain_vectors
from hybrid_retriever import Encoder, HybridRetriever
from hybrid_retriever.documents import Array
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


def searches(
    data: Collection,
    queries: Sequence[str],
    encoder: Encoder,
    variants: Mapping[str, Mapping[str, Any]],
    **recipe: Any,
) -> dict[str, Search]:
    """Ways to search one new index. The queries' vectors are made beforehand."""
    retriever = HybridRetriever(model=encoder, **recipe)
    retriever.add(data.documents)
    vectors = dict(zip(queries, retriever.embed(queries), strict=True))

    def search(options: Mapping[str, Any], query: str) -> list[str]:
        hits = retriever.search(query, embedding=vectors[query], unit="document", **options)
        return [hit.id for hit in hits]

    return {name: functools.partial(search, options) for name, options in variants.items()}


def glue(data: Collection, queries: Sequence[str]) -> Search:
    peer = Glue(data.texts, MINILM)
    vectors: dict[str, Array] = dict(zip(queries, plain_vectors(MINILM, queries), strict=True))
    return lambda query: data.ids(peer.search(query, vector=vectors[query]))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    add = parser.add_argument
    add("folders", nargs="+", type=Path)
    add("--model", default=DEFAULT_MODEL, help="ours; glue has MiniLM (default: %(default)s)")
    add("--queries", type=int, default=1200, metavar="N", help="the first N judged (default: 1200)")
    add("--ablate", action="store_true", help="also turn each default technique off")
    add("--exact", action="store_true", help="also use unquantised sentence-transformers vectors")
    add("--no-glue", action="store_true")
    given = parser.parse_args(arguments)
    if unjudged := [folder for folder in given.folders if not (folder / "qrels").is_dir()]:
        parser.error(f"{unjudged[0]} has no qrels folder, and so no judgements")

    encoder = CachedEncoder(given.model)
    scores: defaultdict[str, list[float]] = defaultdict(list)
    costs: defaultdict[str, list[float]] = defaultdict(list)
    for data in map(Collection, given.folders):
        queries = dict(islice(data.labels.queries.items(), given.queries))
        texts = list(queries.values())
        systems = searches(data, texts, encoder, MODES | (SEARCH_ABLATIONS if given.ablate else {}))
        for name, recipe in INDEX_ABLATIONS.items() if given.ablate else ():
            systems |= searches(data, texts, encoder, {name: {}}, **recipe)
        if given.exact:
            variants = {f"{mode}, exact": MODES[mode] for mode in ("dense", DEFAULTS)}
            systems |= searches(data, texts, ExactEncoder(given.model), variants)
        if data.has("glue") and not given.no_glue:
            systems["glue with MiniLM"] = glue(data, texts)
        for name, timed in in_turns(systems, texts, warm_up=texts[:1], turn=25).items():
            scores[name].append(data.ndcg(queries, timed.results))
            costs[name].append(timed.median_ms)

    def line(name: str) -> list[str]:
        return [name, *(f"{s:.3f}" for s in (*scores[name], statistics.mean(scores[name])))]

    def added_by_default(figures: Mapping[str, list[float]], name: str) -> float:
        baseline = "sparse" if name.startswith("sparse") else DEFAULTS
        return statistics.mean(figures[baseline]) - statistics.mean(figures[name])

    header = ["nDCG@10", *(folder.resolve().name for folder in given.folders), "mean"]
    ablations = [*SEARCH_ABLATIONS, *INDEX_ABLATIONS]
    print(f"{given.model} on {encoder.runtime}; at most {given.queries:,} queries a collection.\n")
    print(table(header, (line(name) for name in scores if name not in ablations)))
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
