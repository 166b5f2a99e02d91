"""The data model that every stage shares."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hybrid_retriever.origin import Origin, link_to
from hybrid_retriever.parallel import cached_property

Array: TypeAlias = NDArray[Any]
Vector: TypeAlias = Sequence[float] | Array


@dataclass(frozen=True, slots=True)
class Document:
    """A text to index.

    An empty `id` is derived from the content. A document with its own `embedding` is one passage.
    `markup=False` says that the text has no Markdown or reStructuredText headings, as in source
    code. Form feeds in the text separate its pages. A reader sets `origin`.
    """

    text: str
    id: str = ""
    title: str = ""
    metadata: dict[str, Any] = field(default_factory=dict)
    embedding: Vector | None = field(default=None, repr=False)
    markup: bool = True
    origin: Origin | None = None

    @property
    def own_id(self) -> str:
        """Without its source's `id_prefix`."""
        return self.origin.own_id(self.id) if self.origin else self.id

    @property
    def is_whole_file(self) -> bool:
        return bool(self.origin and self.origin.path == self.own_id)


DocumentLike: TypeAlias = Document | Mapping[str, Any] | str


class Passage(NamedTuple):
    """A span of a document's text, in characters: the unit that both legs rank."""

    start: int
    end: int
    headings: tuple[str, ...] = ()
    page: int | None = None
    lines: tuple[int, int] | None = None
    anchor: str = ""
    table_header: str = ""  # of the table that it starts within
    defines: tuple[str, ...] = ()  # names in source code
    is_contents: bool = False  # a table of contents or an index, which only points elsewhere


class LegRank(NamedTuple):
    """Where one ranked list put a hit. Ranks start at 1."""

    rank: int
    score: float


@dataclass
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
    _: KW_ONLY
    lines: tuple[int, int] | None = None  # the first and the last in a text file, from 1
    anchor: str = ""  # of the heading above it
    table_header: str = ""  # of the table that `text` starts within
    origin: Origin | None = None  # the file that its document was read from
    corrections: dict[str, str] = field(default_factory=dict)  # of the query's typos
    fell_back: bool = False  # to keywords alone, as the hosted model was down
    revision: str = ""  # a digest of the document's title, metadata and text
    if TYPE_CHECKING:
        highlighter: Any = field(init=False)
    highlighter = None  # of its query; no field, so it is not compared, shown or pickled

    @property
    def link(self) -> str | None:
        """What opens the place, such as src/app.py#L12-L30, if it has an origin or a URL."""
        return link_to(self.origin, self.metadata, self.lines, self.page, self.anchor)

    @cached_property
    def matches(self) -> list[tuple[int, int]]:
        """The (start, end) of each of the query's words, in the document's text."""
        spans = self.highlighter.matches(self.text) if self.highlighter else []
        return [(self.start + start, self.start + end) for start, end in spans]

    @cached_property
    def snippet(self) -> str:
        """The sentence, rows or lines of `text` that answer the query best."""
        is_code = bool(self.origin and self.origin.format == "code")
        return self.highlighter.snippet(self.text, is_code) if self.highlighter else ""

    def __getstate__(self) -> dict[str, Any]:
        results = {"matches": self.matches, "snippet": self.snippet} if self.highlighter else {}
        return {**vars(self), **results, "highlighter": None}


@dataclass(slots=True, eq=False)
class RankedList:
    """Row numbers and their scores, best first; ties go to the lower row."""

    ids: NDArray[np.int64]
    scores: NDArray[np.float32]

    def __len__(self) -> int:
        return len(self.ids)

    def head(self, k: int) -> "RankedList":
        return self if len(self.ids) <= k else RankedList(self.ids[:k], self.scores[:k])


class _AddCounts(NamedTuple):
    added: int = 0
    updated: int = 0
    unchanged: int = 0


class AddResult(_AddCounts):
    """How many documents an `add` created, replaced, and found to be there already.

    Those three are the tuple, and sum to the documents given. `removed` counts for `replace`.
    """

    removed = 0
    refused: Mapping[str, str] = MappingProxyType({})  # by id, why a hosted model refuses a passage

    def with_details(self, removed: int = 0, refused: Mapping[str, str] = refused) -> "AddResult":
        result = AddResult(*self)
        result.removed, result.refused = removed, dict(refused)
        return result

    def __repr__(self) -> str:
        removed = f", removed={self.removed}" if self.removed else ""
        refused = f", refused={list(self.refused)}" if self.refused else ""
        return f"{super().__repr__()[:-1]}{removed}{refused})"


def unshare_metadata(hits: Iterable[Hit]) -> None:
    """Hits of one document share its metadata's lists. This gives each hit its own."""
    first: dict[str, Hit] = {}
    copiers: dict[str, Callable[[], Any]] = {}
    for hit in hits:
        if first.setdefault(hit.id, hit) is not hit:
            if hit.id not in copiers:
                copiers[hit.id] = _copier(hit.metadata)
            hit.metadata = copiers[hit.id]()


def _copier(value: list[Any] | dict[str, Any]) -> Callable[[], Any]:
    """Unlike `deepcopy`, it looks through a long access list once, and not for each copy."""
    items = value.items() if isinstance(value, dict) else enumerate(value)
    nested = [(key, _copier(item)) for key, item in items if isinstance(item, list | dict)]

    def copy() -> Any:
        result: Any = value.copy()
        for key, copy_item in nested:
            result[key] = copy_item()
        return result

    return copy
