"""Writes a file of model-labelled questions about an index's own passages."""

import csv
import io
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hybrid_retriever import limits
from hybrid_retriever.errors import HybridRetrieverError, InputError
from hybrid_retriever.evaluation import asking
from hybrid_retriever.evaluation.label_files import MODEL_LABELLED
from hybrid_retriever.evaluation.printing import Report, Table
from hybrid_retriever.evaluation.rows import PathLike, guarded, unguarded
from hybrid_retriever.evaluation.sampling import Sampled, sample_passages
from hybrid_retriever.scope import Searchable, within

COLUMNS = ["question", "document_id", "answer", "origin"]
MOST_QUESTIONS = 100_000
TRIES = 3  # passages for each question that is wanted; it bounds what a poor model costs


@dataclass(repr=False)
class QuestionFile(Report):
    """What `write_questions` did. It prints as a few sentences."""

    path: Path
    wanted: int
    earlier: int  # rows that the file had already
    written: int = 0
    dropped: Counter[str] = field(default_factory=Counter)  # replies, by reason

    @property
    def lacking(self) -> int:
        return max(0, self.wanted - self.earlier - self.written)

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"path": str(self.path)}

    def _blocks(self) -> list[str | Table]:
        earlier = f", after the {self.earlier:,} that it had" if self.earlier else ""
        blocks: list[str | Table] = [
            f"Model-labelled questions written to {self.path.name}: {self.written:,}{earlier}."
        ]
        if self.dropped:
            blocks.append(Table(["dropped", "replies"], self.dropped.most_common()))
        if self.lacking:
            blocks.append(
                f"It has {self.lacking:,} fewer than were asked for: the index has too few "
                "passages, or too many replies were dropped."
            )
        return blocks


def write_questions(
    retriever: Searchable,
    path: PathLike,
    llm: asking.LanguageModel | str,
    count: int = 100,
    *,
    filter: Mapping[str, Any] | None = None,
    seed: int = 0,
    progress: Callable[[float], object] | None = None,
) -> QuestionFile:
    """Have `llm` write questions about sampled passages, until the CSV at `path` has `count`.

    `llm` is a function from a prompt to text, or "openai:NAME". Each question is saved as it
    comes, and rows that are there are never changed, so the same call resumes. `read_labels`
    reads the file. `progress` is called with each share of the work that is done.
    """
    retriever, path = within(retriever, filter), Path(path).expanduser()
    count = limits.whole_number("count", count, most=MOST_QUESTIONS)
    seed = limits.whole_number("seed", seed, least=0, most=2**32)
    ask, rows = asking.language_model(llm), _rows_in(path)
    result = QuestionFile(path, count, len(rows))
    if not (passages := sample_passages(retriever, TRIES * count, seed)):
        raise InputError("there is no passage to ask about; check the index, and any filter")

    asked, analyzer = {asking.letters_of(row[0]) for row in rows}, retriever.analyzer
    _append(path, [])  # a path that cannot be written must fail before the model is paid
    for passage in _untried(passages, rows)[: TRIES * result.lacking]:
        try:
            question = asking.question_in(ask(asking.prompt_for(passage)))
        except HybridRetrieverError as error:
            kept = result.earlier + result.written
            cure = f"; {path} keeps its {kept:,} questions, and the same call goes on from there"
            raise type(error)(f"{error}{cure if kept else ''}") from None
        flaw = asking.flaw_of(question, passage, analyzer)
        if flaw or asking.letters_of(question) in asked:
            result.dropped[flaw or "repeats a question"] += 1
            continue
        _append(path, [[question, passage.id, passage.text, MODEL_LABELLED]])
        asked.add(asking.letters_of(question))
        result.written += 1
        if progress:
            progress(1 / (count - result.earlier))
        if not result.lacking:
            break
    return result


def _untried(passages: list[Sampled], rows: list[list[str]]) -> list[Sampled]:
    """Those after the last that the file has, so that a row that was deleted stays deleted."""
    answers = {row[2] for row in rows if len(row) > 2}
    done = [place for place, passage in enumerate(passages, 1) if passage.text in answers]
    return passages[max(done, default=0) :]


def _rows_in(path: Path) -> list[list[str]]:
    """Of a file that more rows can be added to. Any other is refused."""
    if not path.exists() or not path.stat().st_size:
        return []
    try:
        with path.open(encoding="utf-8-sig", newline="") as stream:
            reader = csv.reader(stream, strict=True)
            if next(reader, [])[: len(COLUMNS)] == COLUMNS:
                return [list(map(unguarded, row)) for row in reader if any(row)]
    except (UnicodeError, csv.Error):
        pass
    raise InputError(
        f"{path} exists, and is not a UTF-8 CSV with the columns {','.join(COLUMNS)}; "
        "it was left as it is, so name another file"
    )


def _append(path: Path, rows: Sequence[Sequence[str]]) -> None:
    """The file is opened anew each time, as an editor may have replaced it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as stream:
        text = io.StringIO()
        writer = csv.writer(text)
        if not stream.tell():
            text.write("\ufeff")  # or Excel guesses another encoding
            writer.writerow(COLUMNS)
        elif rows:
            stream.seek(-1, io.SEEK_END)
            text.write("" if stream.read(1) == b"\n" else "\r\n")
        writer.writerows(map(guarded, row) for row in rows)
        stream.write(text.getvalue().encode())
