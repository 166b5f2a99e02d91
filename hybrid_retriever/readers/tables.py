"""Tables: a document for each row."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

from hybrid_retriever.documents import Document
from hybrid_retriever.errors import InputError
from hybrid_retriever.metadata.cells import as_written
from hybrid_retriever.metadata.keys import ORIGIN_KEYS, folded
from hybrid_retriever.readers.cells import Meaning, read_cell
from hybrid_retriever.readers.columns import Columns, text_names
from hybrid_retriever.readers.delimited import CUT_OFF, Row
from hybrid_retriever.readers.files import BadRecord, File, Items, Note, ReadOptions
from hybrid_retriever.readers.headers import Header, find_header

GAPS = {"-", "n/a", "na", "nan", "none", "null", "#n/a"}  # at home in a column of any kind
EXAMPLES = 5  # lines that a note names


def read_table(file: File, format: str) -> Items:
    """CSV or TSV."""
    if header := find_header(file, partial(_wanted_among, file.options)):
        yield from _documents(file, header, header.rows(file))


def is_shortened(old: Document | None, new: Document) -> bool:
    """Whether a cut could have made `new` of `old`."""
    if not old:
        return False
    keys = (old.metadata.keys() & new.metadata.keys()) - ORIGIN_KEYS
    pairs = [(old.text, new.text), *((old.metadata[key], new.metadata[key]) for key in keys)]
    cells = [(as_written(was).lower(), as_written(now).lower()) for was, now in pairs]
    changed = [was.startswith(now) for was, now in cells if was != now]
    return bool(changed) and all(changed)


def read_sheet(file: File, rows: Sequence[Row]) -> Items:
    """A spreadsheet's header and rows. Its numbers are written with a decimal point."""
    top, *body = (row._replace(cells=tuple(map(str.strip, row.cells))) for row in rows)
    header = Header("", top.line, top.used)
    return _documents(file, header, header.below(body))


class ColumnReader:
    """Reads a column's cells, and notes those that have two readings or are unlike most."""

    def __init__(self, name: str, read_cell: Callable[[str], Meaning]) -> None:
        self._name, self._read_cell = name, read_cell
        self._counts: Counter[str] = Counter()  # by kind; "" for those with two readings
        self._examples: dict[str, list[str]] = defaultdict(list)

    def read(self, cell: str | list[str], line: int) -> Any:
        if isinstance(cell, list):
            return [self.read(each, line) for each in cell]
        meaning = self._read_cell(cell)
        self._count(cell, line, meaning)
        return meaning.value

    def _count(self, cell: str, line: int, meaning: Meaning) -> None:
        if cell.lower() in GAPS:
            return
        kind = "" if meaning.doubt else meaning.kind
        self._counts[kind] += 1
        if self._counts[kind] <= EXAMPLES:
            meanings = meaning.doubt and f" may be {meaning.doubt}"
            self._examples[kind].append(f"{cell!r:.40} on line {line}{meanings}")

    def notes(self) -> Iterator[Note]:
        if self._counts[""]:
            yield Note(
                f"column {self._name!r}: {self._listed('')}. Such a cell stays text, in no range; "
                "say which is meant with --notation us, uk or eu"
            )
        kinds = sorted(self._counts.keys() - {""})
        usual = max(kinds, key=lambda kind: (self._counts[kind], kind != "text"), default="text")
        for kind in kinds:
            if usual not in ("text", kind):
                yield Note(
                    f"column {self._name!r} holds {usual}, but also {kind}: {self._listed(kind)}. "
                    "Correct such a cell or, in a column of codes, use --keep-as-text"
                )

    def _listed(self, kind: str) -> str:
        more = self._counts[kind] - EXAMPLES
        return "; ".join(self._examples[kind]) + (f"; and {more:,} more" if more > 0 else "")


def _documents(file: File, header: Header, rows: Iterable[Row]) -> Items:
    names = [name or f"column {place}" for place, name in enumerate(header.names, 1)]
    columns = Columns.choose(dict.fromkeys(names), file.options)
    repeated = [name for name, times in Counter(names).items() if times > 1]  # each is a list
    if columns.id in repeated:
        raise InputError(f"line {header.line}: two columns are named {columns.id!r}; rename one")
    if read_cell(names[0]).kind != "text":
        yield Note(f"line {header.line} was taken for the header; if it is data, add one above it")
    elif other := header.alternative:
        yield Note(
            f"line {header.line} was taken for the header, though line {other} could be; "
            "if so, delete what is above it, and put quotes around cells that hold the delimiter"
        )
    kept = set(map(folded, file.options.get("keep_as_text", ())))
    for name in sorted(kept - set(map(folded, names))):  # other tables of its folder may have it
        yield Note(f"there is no column {name!r} to keep as text")
    others = [name for name in names if not columns.has(name) and folded(name) not in kept]
    meaning_of = partial(
        read_cell, delimiter=header.delimiter, notation=file.options.get("notation")
    )
    readers = {name: ColumnReader(name, meaning_of) for name in others}

    number, skipped, short_rows = 0, [], 0
    last: Document | None = None  # held back until it is known whether the table ends in it
    is_open = False
    for row in rows:
        is_short = len(row.cells) < len(names)
        # Some programs leave out empty cells at the end of each row. A cut shortens only the last.
        is_open = not row.has_line_end or (is_short and short_rows < 2)
        if is_short and not (row.fault or row.has_line_end or short_rows):
            row = Row(row.line, ("",), f"{CUT_OFF}; if it is whole, add a line end after it")
        short_rows += is_short
        fault = row.fault or _excess(row, names, header.delimiter)
        cells: dict[str, Any] = {name: cell or None for name, cell in zip_longest(names, row.used)}
        for name in repeated:
            pairs = zip(names, row.used, strict=False)
            cells[name] = [cell for each, cell in pairs if each == name and cell]
        if not (fault or any(cells[name] for name in (*columns.required, columns.title) if name)):
            skipped.append(row.line)
            continue
        if last:
            yield last
        number, last = number + 1, None
        if fault:
            yield BadRecord(f"line {row.line}: {fault}", _sure_id(row, names, columns))
            continue
        typed = {
            name: reader.read(cells[name], row.line)
            for name, reader in readers.items()
            if cells[name]
        }
        last = columns.document(cells, file, number, typed)
    if last:
        file.open_end.update([last.id] if is_open else ())
        yield last
    if skipped and header.delimiter:  # a sheet keeps such rows in its own document
        lines = ", ".join(map(str, skipped[:EXAMPLES])) + ", ..." * (len(skipped) > EXAMPLES)
        yield Note(f"rows with no text were left out, on line {lines}")
    elif not number and header.delimiter:
        yield Note(f"line {header.line} was taken for the header, and no row follows it")
    for reader in readers.values():
        yield from reader.notes()


def _wanted_among(options: ReadOptions, cells: Sequence[str]) -> int:
    """How many of the columns that the options ask for, or else whether a text column."""
    found = set(map(folded, cells))
    if not (texts := len(found & text_names(options))):
        return 0
    others = {
        folded(name) for name in (options.get("id_column"), options.get("title_column")) if name
    }
    return (texts if options.get("text_columns") else 1) + len(found & others)


def _excess(row: Row, names: list[str], delimiter: str) -> str:
    if len(row.used) <= len(names):
        return ""
    advice = f"put quotes around a cell that holds {delimiter!r}"
    return f"{len(row.used)} cells under a header of {len(names)}; {advice}"


def _sure_id(row: Row, names: list[str], columns: Columns) -> str | None:
    """A bad row's id. Past the first cell, a stray delimiter or quote may have moved it."""
    first = row.cells[0] if row.has_line_end else ""  # or else the rows after it are cut off
    return first if columns.id == names[0] and first and '"' not in first else None
