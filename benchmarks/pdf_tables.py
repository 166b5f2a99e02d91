"""How many figures of PDFs' tables are read under their own header, and beside their own label.

The folder has single pages, as `DOCUMENT@PAGE.pdf`, and `truth.json`. For each file, that has
`cells` (a label, its column's headers and a value) or `rows` (a label, its figures, and pairs of a
year and a figure).
"""

import argparse
import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from hybrid_retriever.readers import read

YEAR = re.compile(r"(?<![\d,])20[012]\d(?![\d,])")
FIGURE = re.compile(r"\d[\d,]*")
LABEL_START = 25  # characters; the rest of a label may have wrapped


class Cell(NamedTuple):
    text: str
    row: str
    header: str  # its column's cell in the first row, which is what `table_header` repeats


def squeezed(text: str) -> str:
    return re.sub(r"[^\w.%]|_", "", unicodedata.normalize("NFKC", text).lower())


def cells_of(text: str) -> Iterator[Cell]:
    for is_table, lines in groupby(re.split("[\n\f]", text), lambda line: line.startswith("|")):
        if is_table:
            headers, *rows = (line.strip()[1:].removesuffix("|").split("|") for line in lines)
            for row in rows:
                for cell, header in zip(row, headers, strict=False):
                    yield Cell(cell, squeezed("".join(row)), header)


def are_placed(cells: Sequence[Cell], truth: Sequence[Any]) -> Iterator[bool]:
    """Whether each value is alone in a cell, under its own header and under no other column's."""
    columns = {name for _, headers, _ in truth if len(name := squeezed(headers[-1])) > 3}

    def is_under(cell: Cell, headers: list[str]) -> bool:
        found = rest = squeezed(cell.header)
        for header in sorted(headers, key=len, reverse=True):
            rest = rest.replace(header, "")
        return headers[-1] in found and not any(column in rest for column in columns)

    for label, headers, value in truth:
        yield any(
            squeezed(cell.text).strip(".%") == squeezed(value).strip(".%")
            and squeezed(label) in cell.row
            and is_under(cell, list(map(squeezed, headers)))
            for cell in cells
        )


def years_over(cells: Sequence[Cell], label: str, figure: str) -> set[str]:
    """The years in the header of the first cell that has this figure alone, in the label's row."""
    for cell in cells:
        if FIGURE.findall(cell.text) == [figure] and squeezed(label)[:LABEL_START] in cell.row:
            return set(YEAR.findall(cell.header))
    return set()


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pdf_tables", description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args(arguments).folder
    by_document, years = defaultdict(list), []
    for name, truth in json.loads((folder / "truth.json").read_bytes()).items():
        cells = [cell for document in read(folder / name) for cell in cells_of(document.text)]
        by_document[name.partition("@")[0]] += are_placed(cells, truth.get("cells", []))
        for label, _, pairs in truth.get("rows", []):
            years += [(year, years_over(cells, label, figure)) for year, figure in pairs]
    placed = mean(mean(each) for each in by_document.values() if each)
    right = mean(found == {year} for year, found in years)
    wrong = mean(bool(found) and year not in found for year, found in years)
    print(f"cells: {placed:.1%} are right, as a mean over the documents")
    print(f"rows: {right:.1%} of figures are under their own year, and {wrong:.1%} under another")


if __name__ == "__main__":
    main()
