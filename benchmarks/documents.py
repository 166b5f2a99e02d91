"""How often the answer is among ten hits, with and without the list of documents.

Each folder has `files/` and `questions.jsonl`. A line of that has a `question`, its `file`, and the
`pages` of its answer or a `quote` of it. A BEIR folder is searched with the paragraphs that share a
title joined into one document. The index is kept between runs, so only changes are embedded.
"""

import argparse
import json
import math
import random
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

from benchmarks.results import table
from benchmarks.vectors import CachedEncoder, cache_folder
from hybrid_retriever import Hit, HybridRetriever
from hybrid_retriever.evaluation import read_beir
from hybrid_retriever.models.encoders import SHORT_NAMES
from hybrid_retriever.sync import sync

WITHOUT = {"weights": {"document": 0}}
QUOTED = 60  # characters at either end of a quote, which two passages may share


class Question(NamedTuple):
    text: str
    id: str
    pages: Sequence[int] = ()
    quote: str = ""

    def is_answered_by(self, hit: Hit) -> bool:
        text, quote = " ".join(hit.text.split()), " ".join(self.quote.split())
        is_quoted = bool(quote) and (quote[:QUOTED] in text or quote[-QUOTED:] in text)
        return hit.id == self.id and (hit.page in self.pages or is_quoted)


def load(folder: Path, retriever: HybridRetriever, most: int) -> Iterator[Question]:
    """Index the folder's documents, and give its questions."""
    if (folder / "files").is_dir():
        sync(retriever, folder / "files")
        for row in map(json.loads, (folder / "questions.jsonl").read_bytes().splitlines()[:most]):
            id = f"files/{row['file']}"
            yield Question(row["question"], id, row.get("pages", ()), row.get("quote", ""))
        return
    documents, queries, qrels = read_beir(folder)
    paragraphs, articles = {each.id: each for each in documents}, defaultdict(list)
    for each in paragraphs.values():
        articles[each.title or each.id].append(each.text)
    retriever.add(
        {"id": title, "title": title, "text": "\n\n".join(texts), "metadata": {"source": title}}
        for title, texts in articles.items()
    )
    for id in random.Random(0).sample(sorted(queries), min(most, len(queries))):
        answer = paragraphs[next(iter(qrels[id]))]
        yield Question(queries[id], answer.title or answer.id, quote=answer.text)


def figures(folder: Path, model: str, most: int) -> dict[str, str]:
    index = (
        cache_folder() / f"documents-{xxh3_64_hexdigest(repr((folder.resolve(), model)).encode())}"
    )
    with HybridRetriever(index, model=CachedEncoder(model)) as retriever:
        questions = list(load(folder, retriever, most))
        retriever.compact()
        vectors = retriever.embed(each.text for each in questions)

        def scores(options: Callable[[Question], dict[str, Any]]) -> str:
            """The share of questions with an answer in ten hits, and nDCG@10 of the first."""
            gains = []
            for question, vector in zip(questions, vectors, strict=True):
                hits = retriever.search(question.text, embedding=vector, **options(question))
                ranks = (n for n, hit in enumerate(hits, 1) if question.is_answered_by(hit))
                gains.append(1 / math.log2(1 + next(ranks, math.inf)))
            return f"{statistics.mean(map(bool, gains)):.2f} / {statistics.mean(gains):.3f}"

        return {
            "questions": str(len(questions)),
            "without the list": scores(lambda _: WITHOUT),
            "with it": scores(lambda _: {}),
            "the right file as a filter": scores(lambda each: {"filter": {"source": each.id}}),
        }


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.documents", description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--model", default="english")
    parser.add_argument("--queries", type=int, default=1200, metavar="N", help="at most so many")
    given = parser.parse_args(arguments)
    model = SHORT_NAMES.get(given.model, given.model)
    columns = {folder.name: figures(folder, model, given.queries) for folder in given.folders}
    names = next(iter(columns.values()))
    print(table(["", *columns], ([n, *(each[n] for each in columns.values())] for n in names)))


if __name__ == "__main__":
    main()
