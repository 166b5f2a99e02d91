"""Writes to the terminal. Results go to standard output, and everything else to standard error."""

import json
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from hybrid_retriever.text.display import CONTROL, printable


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def print_json(value: Any) -> None:
    """One line of JSON, in which control characters stay escaped."""
    from hybrid_retriever.plain import plain

    text = json.dumps(plain(value), ensure_ascii=False)
    print(CONTROL.sub(lambda match: json.dumps(match[0])[1:-1], text), flush=True)


def show(result: Any, as_json: bool) -> None:
    """Print a result as JSON, or else as its text. A list gets a line for each item."""
    if as_json:
        print_json(result.to_dict() if hasattr(result, "to_dict") else result)
        return
    for each in result if isinstance(result, list | Iterator) else [result]:
        print(printable(str(each)), flush=True)


def note(message: str) -> None:
    """One line on standard error, above any progress bar."""
    print(printable(" ".join(message.splitlines())), file=sys.stderr, flush=True)


def note_unknown_keys(retriever: Any, *filters: Any) -> None:
    """A mistyped key would find nothing or, with !=, let everything through."""
    for each in filter(None, filters):
        for key in retriever.unknown_keys(each):
            note(f"warning: no document has the key {key!r}; check its spelling")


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
