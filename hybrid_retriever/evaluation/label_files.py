"""Labelled collections on disk: BEIR folders, TREC files, and a table of questions."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import quote

from hybrid_retriever.documents import Document
from hybrid_retriever.errors import InputError
from hybrid_retriever.evaluation.labels import FollowUp
from hybrid_retriever.evaluation.metrics import Quote
from hybrid_retriever.readers.delimited import DELIMITERS, split_rows
from hybrid_retriever.readers.files import File
from hybrid_retriever.readers.headers import Header, find_header
from hybrid_retriever.readers.json_records import parse_line

Grades: TypeAlias = dict[str, dict[str, int]]  # query id, then document id, to grade

QUERY_ID = "queryid qid questionid topicid"
QUESTION = "question query questiontext querytext questions queries text"
DOCUMENT = """documentid docid corpusid docno pid relevantid relevantdocumentid relevantdocid
expectedid articleid document doc relevantdocument relevantdoc expecteddocument article"""
GRADE = """grade relevance score relevancescore relevancegrade rel rating label judgement judgment
relevant isrelevant"""
HISTORY = "history chathistory"
CORPUS_ROLES = {"id": "id docid", "text": "text contents", "title": "title", "metadata": "metadata"}
QUERY_ROLES = {"id": f"id {QUERY_ID}", "text": QUESTION, "history": HISTORY, "metadata": "metadata"}
QRELS_ROLES = {"query": f"{QUERY_ID} query topic", "document": DOCUMENT, "grade": GRADE}
LABEL_ROLES = {
    "query": QUESTION,
    "document": f"{DOCUMENT} source file id",
    "grade": GRADE,
    "answer": "passage quote excerpt answertext answer",
    "start": "start answerstart",
    "end": "end answerend",
    "origin": "origin",
    "history": HISTORY,
}
MODEL_LABELLED = "model-labelled"  # an origin
WHOLE_NUMBER = re.compile(r"([-+]?\d{1,9})([.,]0+)?")
WORD_GRADES = {"yes": 1, "true": 1, "no": 0, "false": 0}

PathLike: TypeAlias = str | os.PathLike[str]
Roles: TypeAlias = Mapping[str, str]  # each role's usual names, folded, the likeliest first
Rows: TypeAlias = Iterable[tuple[int, dict[str, Any]]]  # with their line numbers

# What a spreadsheet would run as a formula, or rewrite as a number or date, like 007 or 3.10.
UNSAFE_CELL = re.compile(r"'*(?:[-=+@－＝＋＠\s]|(?![1-9]\d{0,10}\Z|0\Z)\d[\d.,:/eE-]*\Z)")


class Labels(NamedTuple):
    queries: dict[str, str]
    qrels: dict[str, dict[str, Any]]  # as `Grades`, with a list of answers where any is given


@dataclass(frozen=True)
class CorpusFile:
    """A BEIR corpus. Each pass reads it anew, so it need not fit in memory."""

    path: Path

    def __iter__(self) -> Iterator[Document]:
        with _opened(self.path) as file:
            for id, row in _rows_with_ids(_json_rows(file, CORPUS_ROLES)):
                yield Document(row["text"], id, row.get("title") or "", row.get("metadata") or {})

    def __len__(self) -> int:
        with _opened(self.path) as file:
            return sum(1 for _ in _lines(file))


class Collection(NamedTuple):
    documents: CorpusFile
    queries: dict[str, str]
    qrels: Grades


def read_beir(folder: PathLike, split: str = "test") -> Collection:
    """corpus.jsonl, qrels/SPLIT.tsv, and those of queries.jsonl that the split labels."""
    folder = Path(folder).expanduser()
    splits = {path.stem: path for path in sorted(folder.glob("qrels/*.tsv"))}
    if not (splits and (folder / "corpus.jsonl").is_file()):
        raise InputError(
            f"{folder} is not a BEIR folder, with corpus.jsonl, queries.jsonl and qrels/test.tsv"
        )
    if split not in splits:
        raise InputError(f"{folder} has no split {split!r}, only {', '.join(splits)}")
    qrels, queries = read_qrels(splits[split]), read_queries(folder / "queries.jsonl")
    if unknown := qrels.keys() - queries.keys():
        raise InputError(
            f"{splits[split]} labels query {min(unknown)!r}, which queries.jsonl lacks"
        )
    labelled = {id: text for id, text in queries.items() if id in qrels}
    return Collection(CorpusFile(folder / "corpus.jsonl"), labelled, qrels)


def read_queries(path: PathLike) -> dict[str, str]:
    """Texts by id, from JSON Lines, a table with a header, or lines of id, tab and text."""
    with _opened(path) as file:
        if next(_lines(file), (0, ""))[1].startswith(("{", "[")):
            found = _json_rows(file, QUERY_ROLES)
        else:
            found = _table_rows(file, QUERY_ROLES, 2) or _topic_rows(file)
        if not (queries := {id: _query(row["text"], row) for id, row in _rows_with_ids(found)}):
            raise InputError("it has no queries")
        return queries


def read_qrels(path: PathLike) -> Grades:
    """Grades by query id and document id, from TREC qrels or a table with a header, as BEIR's."""
    with _opened(path) as file:
        qrels = _qrels(_table_rows(file, QRELS_ROLES, 3) or _trec_rows(file))
    return {query: grades for query, grades in qrels.items() if grades}


def read_labels(path: PathLike) -> Labels:
    """A table with a row for each question and relevant document, and perhaps grade and answer."""
    with _opened(path) as file:
        queries, labels = {}, []
        for line, row in _table_rows(file, LABEL_ROLES, 2) or _headerless_rows(file):
            row = {role: unescape_cell(cell) for role, cell in row.items()}
            text = " ".join(row["query"].split())
            # The same words may follow two histories, so those are part of the id.
            turns = [*row.get("history", "").splitlines(), text] if text else []
            id = " ".join(" > ".join(turns).split())
            queries[id] = _query(text, row)
            labels.append((line, row | {"query": id}))
        return Labels(queries, _qrels(labels))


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
    for name, table in files.items():
        lines = (" ".join(map(_escape_spaces, row)) + "\n" for row in table)
        (folder / name).write_text("".join(lines), encoding="utf-8", newline="\n")
    return [folder / name for name in files]


def _query(text: str, row: Mapping[str, Any]) -> str:
    """With its history, if the row or its metadata has one. A cell has a turn on each line."""
    metadata = row.get("metadata")
    history = row.get("history") or (isinstance(metadata, dict) and metadata.get("history"))
    turns = history.splitlines() if isinstance(history, str) else history
    return FollowUp(text, turns) if turns else text


def _escape_spaces(value: object) -> str:
    return re.sub(r"\s", lambda space: quote(space[0]), str(value))


def _topic_rows(file: File) -> Rows:
    for line, row in _rows_under(file, Header("\t"), {"id": 0, "text": 1}):
        if not row["text"]:
            raise InputError(
                f"line {line}: expected an id, a tab and the query, or a header id,text"
            )
        yield line, row


def _trec_rows(file: File) -> Rows:
    """Query, an unused column that may be absent, document and grade."""
    widths = {3, 4}
    for number, line in _lines(file):
        if line.startswith("#"):
            continue
        if len(fields := re.split(r"\s*\t\s*", line)) not in widths:  # tabs let ids hold spaces
            fields = line.split()
        if len(fields) not in widths:
            raise InputError(
                f"line {number}: {len(fields)} fields, where TREC qrels have a query id, 0, "
                "a document id and a grade"
            )
        widths = {len(fields)}
        yield number, {"query": fields[0], "document": fields[-2], "grade": fields[-1]}


def _headerless_rows(file: File) -> Rows:
    """Two columns need no header, if the first row is plainly a question and not a header."""
    for delimiter in DELIMITERS:
        for row in islice(split_rows(file, delimiter), 1):
            cells = row.used
            if len(cells) == 2 and (cells[0].endswith(("?", "？")) or len(cells[0].split()) > 3):
                return _rows_under(file, Header(delimiter), {"query": 0, "document": 1})
    raise InputError("it needs a header that names its columns, as in question,document_id")


def _rows_with_ids(found: Rows) -> Iterator[tuple[str, dict[str, Any]]]:
    seen: set[str] = set()
    for line, row in found:
        if type(row.get("id")) not in (str, int) or row["id"] == "":
            raise InputError(f'line {line}: it needs an "_id", as a string or a whole number')
        if not isinstance(row.get("text"), str):
            raise InputError(f'line {line}: it needs a "text", as a string')
        if (id := str(row["id"])) in seen:
            raise InputError(f"line {line}: an earlier line has the id {id!r} too")
        seen.add(id)
        yield id, row


def _qrels(rows: Rows) -> dict[str, dict[str, Any]]:
    """By query and document, the grade or, if the rows give any, a list of quotes."""
    qrels: dict[str, dict[str, Any]] = {}
    quotes: dict[tuple[str, str], list[Quote]] = {}
    for line, row in rows:
        query, document = " ".join(row["query"].split()), row["document"]
        try:
            if not query:
                raise InputError("the query is blank; repeat it on each of its rows")
            grades = qrels.setdefault(query, {})
            if not document:  # the query is yet to be labelled
                continue
            grade = _grade(row.get("grade", "1"))
            if grades.setdefault(document, grade) != grade:
                raise InputError(
                    f"{document!r} has the grade {grade} here, and {grades[document]} earlier "
                    "for the same query; keep one"
                )
            if grade > 0 and (answer := _quote(row, grade)):
                quotes.setdefault((query, document), []).append(answer)
        except InputError as error:
            raise InputError(f"line {line}: {error}") from None
    if not any(qrels.values()):
        raise InputError("it has no labels")
    for (query, document), answers in quotes.items():
        qrels[query][document] = answers
    return qrels


def _quote(row: Mapping[str, str], grade: int) -> Quote | None:
    text, is_by_model = row.get("answer", ""), row.get("origin", "").lower() == MODEL_LABELLED
    answer = Quote(text, grade=grade, model_labelled=is_by_model)
    if row.get("end"):  # a start alone says nothing that the text does not
        return replace(answer, start=_offset(row.get("start", "")), end=_offset(row["end"]))
    return answer if text or is_by_model else None


def _offset(cell: str) -> int:
    if not (whole := WHOLE_NUMBER.fullmatch(cell)):
        raise InputError(f"start and end are an answer's offsets in characters, not {cell!r}")
    return int(whole[1])


def _grade(cell: str) -> int:
    if whole := WHOLE_NUMBER.fullmatch(cell):
        return int(whole[1])
    if cell.lower() not in WORD_GRADES:
        raise InputError(f"a grade must be a whole number, yes or no, not {cell!r}")
    return WORD_GRADES[cell.lower()]


def escape_cell(cell: str) -> str:
    """`cell`, as text that a spreadsheet leaves alone."""
    return "'" + cell if UNSAFE_CELL.match(cell) else cell


def unescape_cell(cell: str) -> str:
    return cell.removeprefix("'") if UNSAFE_CELL.match(cell) else cell


@contextmanager
def _opened(path: PathLike) -> Iterator[File]:
    """Whatever goes wrong inside becomes an error that names the file."""
    path = Path(path).expanduser()
    try:
        yield File(path, path.name, {})
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeError:
        raise InputError(f"{path}: its encoding is mixed; save it as UTF-8") from None


def _lines(file: File) -> Iterator[tuple[int, str]]:
    """Those that are not blank, with their numbers."""
    with file.open() as stream:
        for number, line in enumerate(stream, 1):
            if line := line.lstrip("\ufeff").strip():  # joined files keep their byte-order marks
                yield number, line


def _json_rows(file: File, roles: Roles) -> Rows:
    for number, line in _lines(file):
        if not isinstance(record := parse_line(line), dict):
            cause = record if isinstance(record, InputError) else "not a JSON object"
            raise InputError(f"line {number}: {cause}; write one object on each line")
        values, places = list(record.values()), _columns_by_role(record, roles)
        yield number, {role: values[place] for role, place in places.items()}


def _table_rows(file: File, roles: Roles, required: int) -> Rows | None:
    """The rows under a header that names the first `required` roles, or None if there is none."""
    needed = set(islice(roles, required))

    def recognise(cells: Iterable[str]) -> int:
        return required if needed <= _columns_by_role(cells, roles).keys() else 0

    if (header := find_header(file, recognise)) and recognise(header.names):
        return _rows_under(file, header, _columns_by_role(header.names, roles))
    return None


def _rows_under(file: File, header: Header, places: Mapping[str, int]) -> Rows:
    width = len(header.names) or len(places)
    for row in header.rows(file):
        line, cells = row.line, row.used
        if row.fault:
            raise InputError(f"line {line}: {row.fault}")
        if len(cells) > width:
            raise InputError(
                f"line {line}: {len(cells)} cells, not {width}; write one value in each column, "
                f"with quotes around any that holds {header.delimiter!r}"
            )
        yield line, {role: cells[at] if at < len(cells) else "" for role, at in places.items()}


def _columns_by_role(names: Iterable[str], roles: Roles) -> dict[str, int]:
    folded = [re.sub(r"[\W_]", "", name).casefold() for name in names]
    if folded[:1] == ["id"] and "id" not in roles:
        folded[0] = ""  # it numbers the rows, and names no document
    places: dict[str, int] = {}
    for role, usual in roles.items():
        found = (folded.index(name) for name in usual.split() if name in folded)
        if free := [place for place in found if place not in places.values()]:
            places[role] = free[0]
    return places
