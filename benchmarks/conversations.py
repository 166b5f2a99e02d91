"""nDCG@10 of a chat's last turn, alone and with its history, and after a change of subject.

Each folder is in BEIR's layout. A query has `metadata.history`, and may have `metadata.standalone`,
a rewrite. With `metadata.spans`, the answer's offsets, passages are scored and not documents.
"""

import argparse
import hashlib
import json
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.results import table
from benchmarks.vectors import CachedEncoder
from hybrid_retriever import HybridRetriever
from hybrid_retriever.evaluation import read_beir
from hybrid_retriever.evaluation.metrics import RankingScorer
from hybrid_retriever.models.encoders import SHORT_NAMES

STRANGERS = 4  # other conversations' histories, each put before every standalone question


class Question(NamedTuple):
    chat: str
    text: str
    history: list[dict[str, str]]
    standalone: str | None
    grades: dict[str, int]


def questions(folder: Path, retriever: HybridRetriever) -> tuple[list[Question], str]:
    """And the unit that is scored."""
    qrels, found, unit = read_beir(folder).qrels, [], "document"
    for row in map(json.loads, (folder / "queries.jsonl").read_text("utf-8").splitlines()):
        about, grades = row["metadata"], qrels[row["_id"]]
        if spans := about.get("spans"):
            unit, grades = "passage", dict.fromkeys(passages_over(retriever, spans), 1)
        standalone = about.get("standalone") if about["history"] else row["text"]
        # Both public sets begin a turn's id with its conversation's, of 32 characters.
        found.append(Question(row["_id"][:32], row["text"], about["history"], standalone, grades))
    return found, unit


def passages_over(retriever: HybridRetriever, spans: list[dict[str, Any]]) -> Iterator[str]:
    for span in spans:
        for each in retriever._read(lambda corpus, id=span["doc"]: corpus.entry(id)).passages:
            if each.start < span["end"] and span["start"] < each.end:
                yield f"{span['doc']}#{each.start}"


def is_held_out(question: Question) -> bool:
    """Half of the conversations had no part in choosing the constants."""
    return hashlib.md5(question.chat.encode()).digest()[0] % 2 == 1


def scores(folder: Path, model: str, held_out: bool, **options: Any) -> dict[str, str]:
    retriever = HybridRetriever(model=CachedEncoder(SHORT_NAMES.get(model, model)))
    retriever.add(read_beir(folder).documents)
    everything, unit = questions(folder, retriever)
    asked = [each for each in everything if is_held_out(each) or not held_out]

    def ndcg(cases: Sequence[Question]) -> str:
        if not cases:
            return ""
        texts, histories = [each.text for each in cases], [each.history for each in cases]
        found = retriever.search_many(texts, histories=histories, unit=unit, **options)
        ids = [[f"{h.id}#{h.start}" if unit == "passage" else h.id for h in hits] for hits in found]
        return f"{RankingScorer([each.grades for each in cases], 10).score(ids)['ndcg'].mean():.3f}"

    def alone(cases: Sequence[Question]) -> list[Question]:
        return [each._replace(history=[]) for each in cases]

    def of_user(each: Question) -> Question:
        return each._replace(history=[turn for turn in each.history if turn["role"] == "user"])

    rewritten = [each for each in asked if each.history and each.standalone]
    standalone = [each._replace(text=each.standalone) for each in asked if each.standalone]
    dice, chats = random.Random(0), [each for each in everything if each.history]
    changed = [
        each._replace(history=other.history)
        for each in standalone
        for other in dice.sample([other for other in chats if other.chat != each.chat], STRANGERS)
    ]
    return {
        "turns": str(len(asked)),
        "the last turn alone": ndcg(alone(asked)),
        "with history": ndcg(asked),
        "with the user's turns only": ndcg(list(map(of_user, asked))),
        "follow-ups that have a rewrite": str(len(rewritten)),
        "those, alone": ndcg(alone(rewritten)),
        "those, with history": ndcg(rewritten),
        "their rewrites": ndcg(alone([each._replace(text=each.standalone) for each in rewritten])),
        "their rewrites, with history": ndcg([e._replace(text=e.standalone) for e in rewritten]),
        "standalone questions": str(len(standalone)),
        "those, with no history": ndcg(alone(standalone)),
        "those, after another chat": ndcg(changed),
    }


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.conversations", description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--model", default="english")
    parser.add_argument("--mode", choices=("hybrid", "sparse", "dense"), default="hybrid")
    parser.add_argument("--rerank", action="store_true")
    given = parser.parse_args(arguments)
    columns = {
        folder.name + (", held out" if held_out else ""): scores(
            folder, given.model, held_out, mode=given.mode, rerank=given.rerank
        )
        for folder in given.folders
        for held_out in (False, True)
    }
    names = next(iter(columns.values()))
    print(table(["", *columns], ([n, *(each[n] for each in columns.values())] for n in names)))


if __name__ == "__main__":
    main()
