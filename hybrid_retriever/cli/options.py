"""What the commands share: options, opening an index, and writing to the terminal.

Results go to standard output, and everything else to standard error.
"""

import json
import logging
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hybrid_retriever.errors import InputError
from hybrid_retriever.metadata.cells import CodeCell
from hybrid_retriever.text.display import CONTROL, printable

if TYPE_CHECKING:
    from hybrid_retriever.retriever import HybridRetriever

_INDEX = typer.Option("--index", "-i", metavar="DIR", help="The index's folder.")
IndexOption = Annotated[Path, _INDEX]
OptionalIndexOption = Annotated[Path | None, _INDEX]
ModelOption = Annotated[
    str | None,
    typer.Option(
        "--model",
        metavar="NAME",
        help="fast, english, multilingual, a sentence-transformers name or folder, openai:NAME, "
        "or 'none' for keywords only. By default, a new index chooses by its documents.",
    ),
]
QueryPromptOption = Annotated[
    str | None,
    typer.Option(metavar="TEXT", help="Put before each query, in place of the model's prompt."),
]
DocumentPromptOption = Annotated[
    str | None,
    typer.Option(metavar="TEXT", help="Put before each passage, in place of the model's prompt."),
]
LanguageOption = Annotated[
    str | None,
    typer.Option(
        "--language",
        metavar="NAME",
        help="For stemming and stop words: english, german... or none. "
        "By default, a new index chooses by its documents.",
    ),
]
PassageTokensOption = Annotated[
    int | None, typer.Option(metavar="N", help="The most tokens in a passage.")
]
OverlapOption = Annotated[
    int | None, typer.Option(metavar="N", help="Tokens that consecutive passages share.")
]
FilterOption = Annotated[
    list[str] | None,
    typer.Option(
        "--filter",
        "-f",
        metavar="TEST",
        help="On metadata: KEY=VALUE (or != < <= > >=), or a filter in JSON. Repeat it for 'and'.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]

COMPARISON = re.compile(r"([^=!<>]+?)\s*(==?|!=|<=?|>=?)\s*(.*)", re.DOTALL)
OPERATORS = {
    "=": "$in",
    "==": "$in",
    "!=": "$nin",
    "<": "$lt",
    "<=": "$lte",
    ">": "$gt",
    ">=": "$gte",
}


def recipe_options(model: str | None = None, language: str | None = None, **others: Any) -> Any:
    """Keyword arguments for a retriever: the options that were given, with 'none' as None."""
    given = {"model": model, "language": language and language.lower(), **others}
    return {
        name: None if str(value).lower() == "none" else value
        for name, value in given.items()
        if value is not None
    }


def open_retriever(
    index: Path | None, *, create: bool = False, **options: Any
) -> "HybridRetriever":
    """The index in that folder, or with None a new one in memory. `options` are as typed."""
    from hybrid_retriever.retriever import HybridRetriever

    return HybridRetriever(index, create=create or index is None, **recipe_options(**options))


def parse_filters(tests: Sequence[str] | None) -> dict[str, Any] | None:
    """The values of `--filter`, as one filter."""
    return {"$and": list(map(_parse_test, tests))} if tests else None


def note_unknown_keys(retriever: "HybridRetriever", filter: dict[str, Any] | None) -> None:
    """A mistyped key would find nothing or, with !=, let everything through."""
    for key in retriever.unknown_keys(filter) if filter else ():
        note(f"warning: no document has the key {key!r}; check its spelling")


def _parse_test(test: str) -> Any:
    if test.lstrip().startswith("{"):
        try:
            return json.loads(test)
        except ValueError as error:
            raise InputError(f"--filter {test} is not valid JSON: {error}") from None
    if not (match := COMPARISON.fullmatch(test.strip())):
        raise InputError(f"--filter {test} compares nothing; write KEY=VALUE, as in tenant=acme")
    key, operator, written = match[1], OPERATORS[match[2]], match[3]
    if operator in ("$in", "$nin"):
        # A shell leaves no quotes, so year=2024 stands for both the number and the string.
        return {key: {operator: [_operand(written), written]}}
    return {key: {operator: _bound(test, written)}}


def _operand(written: str) -> Any:
    """What a table's cell would be, so that 3.10 is not 3.1. Else JSON, such as null or "12"."""
    from hybrid_retriever.readers.cells import read_cell

    if (meaning := read_cell(written)).kind != "text":
        return meaning.value
    try:
        return json.loads(written, parse_constant=str)
    except ValueError:
        return written


def _bound(test: str, written: str) -> Any:
    from hybrid_retriever.readers.cells import read_cell

    if doubt := read_cell(written).doubt:
        raise InputError(
            f"--filter {test}: {written} may be {doubt}; write it like 2024-12-31 or 1234.5"
        )
    operand = _operand(written)
    is_padded = isinstance(operand, CodeCell) and isinstance(operand.size, float)
    return operand.size if is_padded else operand


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def print_json(value: Any) -> None:
    """One line of JSON, in which control characters stay escaped."""
    from hybrid_retriever.plain import plain

    text = json.dumps(plain(value), ensure_ascii=False)
    print(CONTROL.sub(lambda match: json.dumps(match[0])[1:-1], text), flush=True)


def note(message: str) -> None:
    """One line on standard error, above any progress bar."""
    print(printable(" ".join(message.splitlines())), file=sys.stderr, flush=True)


class NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(getattr(record, "in_command", None) or record.getMessage())


@contextmanager
def progress(description: str, total: float | None = None) -> Iterator[Callable[..., None]]:
    """A bar on standard error, if that is a terminal. Yields `advance(amount, total=None)`."""
    if not sys.stderr.isatty():
        yield lambda amount, total=None: None
        return
    from rich.console import Console
    from rich.progress import Progress, TimeElapsedColumn

    columns = (*Progress.get_default_columns(), TimeElapsedColumn())
    with Progress(
        *columns,
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        speed_estimate_period=300,
    ) as bar:
        task = bar.add_task(description, total=total)
        yield lambda amount, total=None: bar.update(task, advance=amount, total=total)
