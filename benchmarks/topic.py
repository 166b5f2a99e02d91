"""Fits the coefficients of `Context.on_topic`, and scores them with each collection left out."""

import argparse
import dataclasses
import random
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from benchmarks.collection import Collection
from benchmarks.results import table
from benchmarks.vectors import CachedEncoder
from hybrid_retriever import HybridRetriever
from hybrid_retriever.context import topic
from hybrid_retriever.documents import Array
from hybrid_retriever.evaluation.label_files import read_queries
from hybrid_retriever.models.encoders import SHORT_NAMES
from hybrid_retriever.reader import Reader

OWN, FROM_EACH_OTHER = 150, 25  # questions
SMALL_SIZES, SMALL_QUESTIONS = (5, 50), 75  # documents; and questions for each size
KEEPING = 2  # how much worse it is to turn away a good question than to keep a stray one


class Asked(NamedTuple):
    """A question, put to a collection."""

    index: str
    origin: str  # the question's own collection
    kind: str  # whole, small, keywords or unanswerable
    evidence: list[float]


def ask(reader: Reader, text: str) -> list[float]:
    [query], request = reader._run_query(text, 1, None, {}, lambda _, *prepared: prepared)
    [best] = reader.search(text, 1, embedding=query.vector, mode="dense")
    matches = reader.search(text, 1, mode="sparse", typos=True)
    match = matches[0].legs["sparse"].score if matches and "sparse" in matches[0].legs else 0
    return topic.features(query, request, match, best.score)


def keywords(data: Collection) -> list[str]:
    """Of each question, the longest one or two words that its answer has too."""
    texts = dict(zip((each.id for each in data.documents), data.texts, strict=True))
    short = []
    for number, (id, question) in enumerate(data.queries().items()):
        answer = " ".join(texts.get(each, "") for each in data.labels.qrels[id]).lower().split()
        shared = [word for word in dict.fromkeys(question.lower().split()) if word in answer]
        short.append(" ".join(sorted(shared, key=len)[-1 - number % 2 :]))
    return [each for each in short if len(each) > 4]


def questions(data: Collection, strangers: Sequence[Collection], model: str) -> Iterator[Asked]:
    name, dice = data.folder.name, random.Random(0)
    retriever = HybridRetriever(model=CachedEncoder(SHORT_NAMES[model]))
    retriever.add(dataclasses.replace(each, metadata={"id": each.id}) for each in data.documents)
    stray = [
        (other.folder.name, text)
        for other in strangers
        for text in islice(other.queries().values(), FROM_EACH_OTHER)
    ]
    for origin, text in [*((name, text) for text in data.queries().values()), *stray]:
        yield Asked(name, origin, "whole", ask(retriever, text))
    for other in [data, *strangers]:
        for text in keywords(other)[: SMALL_QUESTIONS if other is data else 10]:
            yield Asked(name, other.folder.name, "keywords", ask(retriever, text))
    ids = list(retriever.ids())
    for size in SMALL_SIZES:
        for id, text in islice(data.queries().items(), SMALL_QUESTIONS):
            answer = max(data.labels.qrels[id], key=data.labels.qrels[id].__getitem__)
            small = retriever.scoped({"id": {"$in": [answer, *dice.sample(ids, size - 1)]}})
            for origin, asked in [(name, text), dice.choice(stray)]:
                yield Asked(name, origin, "small", ask(small, asked))
    if (file := data.folder / "unanswerable.jsonl").exists():
        for text in read_queries(file).values():
            yield Asked(name, name, "unanswerable", ask(retriever, text))


def fit(asked: Sequence[Asked]) -> Array:
    """Logistic regression."""
    asked = [each for each in asked if each.kind != "unanswerable"]
    evidence = np.array([each.evidence for each in asked])
    is_own = np.array([each.index == each.origin for each in asked])
    weights = np.where(is_own, KEEPING / is_own.sum(), 1 / (~is_own).sum())

    def loss(coefficients: Array) -> tuple[float, Array]:
        odds = evidence @ coefficients
        slopes = weights * (expit(odds) - is_own)
        return weights @ (np.logaddexp(0, odds) - is_own * odds), slopes @ evidence

    return minimize(loss, np.zeros(evidence.shape[1]), jac=True, tol=1e-8).x


def report(asked: Sequence[Asked]) -> str:
    columns = [(kind, own) for kind in ("whole", "small", "keywords") for own in (True, False)]
    columns.append(("unanswerable", True))
    shares = {}
    for name in dict.fromkeys(each.index for each in asked):
        coefficients = fit([each for each in asked if name not in (each.index, each.origin)])
        kept: dict[tuple[str, bool], list[bool]] = {column: [] for column in columns}
        for each in asked:
            if each.index == name:
                kept[each.kind, each.origin == name].append(coefficients @ each.evidence >= 0)
        shares[name] = [np.mean(each) if each else np.nan for each in kept.values()]
    shares["mean"] = np.nanmean(list(shares.values()), axis=0)
    header = ["kept", *(f"{kind}, {'own' if own else 'stray'}" for kind, own in columns)]
    rows = ([name, *(f"{x:.1%}" if x >= 0 else "" for x in row)] for name, row in shares.items())
    return f"{table(header, rows)}\nFitted on all: {fit(asked).round(2).tolist()}"


def asked_of_all(fields: Mapping[Path, str], model: str) -> list[Asked]:
    data = {folder: Collection(folder, most_queries=OWN) for folder in fields}
    return [
        each
        for folder, field in fields.items()
        for each in questions(data[folder], [data[f] for f in data if fields[f] != field], model)
    ]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.topic", description=__doc__)
    parser.add_argument("fields", nargs="+", metavar="FOLDER,...", help="those of one field")
    parser.add_argument("--model", choices=SHORT_NAMES, default="english")
    given = parser.parse_args(arguments)
    fields = {Path(folder): field for field in given.fields for folder in field.split(",")}
    if len(given.fields) < 3:
        parser.error("name at least three fields, so that two are left to fit on")
    print(report(asked_of_all(fields, given.model)))


if __name__ == "__main__":
    main()
