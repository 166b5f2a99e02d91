"""Labelled collections on disk: BEIR folders, TREC files, and a table of questions."""

import csv
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import quote

from hybrid_retriever.documents import Document
from hybrid_retriever.errors import InputError

PathLike: TypeAlias = str | os.PathLike[str]
Grades: TypeAlias = dict[str, dict[str, int]]  # query id, then document id, to grade


class Labels(NamedTuple):
    queries: dict[str, str]
    qrels: Grades


@dataclass(frozen=True)
class CorpusFile:
    """A BEIR corpus. Each pass reads it anew, so it need not fit in memory."""

    path: Path

    def __iter__(self) -> Iterator[Document]:
        for id, record in _records(self.path):
            yield Document(
                record["text"], id, record.get("title") or "", record.get("metadata") or {}
            )

    def __len__(self) -> int:
        return sum(1 for _ in _lines(self.path))


class Collection(NamedTuple):
    documents: CorpusFile
    queries: dict[str, str]
    qrels: Grades


def read_beir(folder: PathLike, split: str = "test") -> Collection:
    """corpus.jsonl, qrels/SPLIT.tsv, and those of queries.jsonl that the split labels."""
    folder = Path(folder).expanduser()
    qrels, queries = (
        read_qrels(folder / "qrels" / f"{split}.tsv"),
        read_queries(folder / "queries.jsonl"),
    )
    labelled = {id: text for id, text in queries.items() if id in qrels}
    return Collection(CorpusFile(folder / "corpus.jsonl"), labelled, qrels)


def read_queries(path: PathLike) -> dict[str, str]:
    return {id: record["text"] for id, record in _records(Path(path))}


def read_qrels(path: PathLike) -> Grades:
    qrels: Grades = {}
    for line in _lines(Path(path)):
        query, *_, document, grade = line.split()
        if grade != "score":
            qrels.setdefault(query, {})[document] = int(grade)
    return qrels


def read_labels(path: PathLike) -> Labels:
    qrels: Grades = {}
    for question, document in list(csv.reader(_lines(Path(path))))[1:]:
        qrels.setdefault(question, {})[document] = 1
    return Labels({question: question for question in qrels}, qrels)


def write_trec(
    folder: PathLike, runs: Mapping[str, Mapping[str, Sequence[str]]], qrels: Grades
) -> list[Path]:
    """trec_eval orders by score and not by rank, so scores count down and never tie."""
    files: dict[str, list[tuple[object, ...]]] = {
        f"{name}.run": [
            (query, "Q0", id, rank, len(ids) + 1 - rank, name)
            for query, ids in run.items()
            for rank, id in enumerate(ids, 1)
        ]
        for name, run in runs.items()
    }
    files["qrels.txt"] = [(query, 0, *each) for query in qrels for each in qrels[query].items()]
    folder = Path(folder).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in files.items():
        lines = (" ".join(map(_one_word, row)) + "\n" for row in rows)
        (folder / name).write_text("".join(lines), encoding="utf-8", newline="\n")
    return [folder / name for name in files]


def _one_word(value: object) -> str:
    return re.sub(r"\s", lambda space: quote(space[0]), str(value))


def _records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    for record in map(json.loads, _lines(path)):
        yield str(record["_id"]), record


def _lines(path: Path) -> Iterator[str]:
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    with path.open(encoding="utf-8-sig") as file:
        yield from filter(str.strip, file)
