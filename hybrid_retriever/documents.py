"""The data model that every stage shares."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Vector: TypeAlias = Sequence[float] | Array


@dataclass(frozen=True, slots=True)
class Document:
    """A text to index.

    An empty `id` is derived from the content. A document with its own `embedding` is one passage.
    `markup=False` says that the text has no Markdown or reStructuredText headings, as in source
    code. Form feeds in the text separate its pages.
    """

    text: str
    id: str = ""
    title: str = ""
    metadata: dict[str, Any] = field(default_factory=dict)
    embedding: Vector | None = field(default=None, repr=False)
    markup: bool = True


DocumentLike: TypeAlias = Document | Mapping[str, Any] | str


class Passage(NamedTuple):
    """A span of a document's text, in characters: the unit that both legs rank."""

    start: int
    end: int
    headings: tuple[str, ...] = ()
    page: int | None = None


class LegRank(NamedTuple):
    """Where one ranked list put a hit. Ranks start at 1."""

    rank: int
    score: float


@dataclass(slots=True)
class Hit:
    """A passage that a search returned: `document.text[start:end] == text`."""

    id: str
    text: str
    start: int
    end: int
    title: str
    metadata: dict[str, Any]
    headings: tuple[str, ...]
    page: int | None
    score: float
    legs: dict[str, LegRank]


@dataclass(slots=True, eq=False)
class RankedList:
    """Row numbers and their scores, best first; ties go to the lower row."""

    ids: NDArray[np.int64]
    scores: NDArray[np.float32]

    def __len__(self) -> int:
        return len(self.ids)

    def head(self, k: int) -> "RankedList":
        return self if len(self.ids) <= k else RankedList(self.ids[:k], self.scores[:k])


class AddResult(NamedTuple):
    """How many documents an `add` created, replaced, and found to be there already."""

    added: int = 0
    updated: int = 0
    unchanged: int = 0
