"""What a search needs of an index, and `View`, which provides it from one snapshot."""

import copy
import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from hybrid_retriever.dense.scan import nearest
from hybrid_retriever.documents import Array, Hit, RankedList
from hybrid_retriever.errors import InputError
from hybrid_retriever.filters.key_counts import KeyCounts
from hybrid_retriever.filters.language import Filter
from hybrid_retriever.filters.values import values_at
from hybrid_retriever.search.candidates import PART, SHARD, Candidates, best_first, join, positions
from hybrid_retriever.settings import Settings
from hybrid_retriever.sparse.formula import Formula, Statistics, Totals
from hybrid_retriever.sparse.query import KeywordQuery, parse_query
from hybrid_retriever.sparse.scoring import best_rows, sum_totals
from hybrid_retriever.sparse.vocabulary import WordPattern
from hybrid_retriever.sparse.whole_documents import Profiles
from hybrid_retriever.store.segment import Entry, Head
from hybrid_retriever.store.snapshot import Part, Snapshot
from hybrid_retriever.text.analyzers import Analyzer
from hybrid_retriever.timing import giving_way

R = TypeVar("R")

PRESENCE = Formula(k1=0)  # a term counts once, in a text of any length

Masks: TypeAlias = list[Array | None]  # for each part, the rows that may be returned


class Cutoff(NamedTuple):
    """A leg lists `depth` passages, at most `most` of a document, and always its best `head`."""

    depth: int
    most: int | None = None
    head: int = 0


class Corpus(Protocol):
    """One committed state of an index or a cluster. `View` documents the methods."""

    settings: Settings
    analyzer: Analyzer
    documents: int
    passages: int
    foreign: int  # passages in a language that the model does not read
    pending: int  # passages that wait for their vectors

    def map_views(self, function: Callable[..., R], *arguments: Any) -> list[R]: ...

    def ids(self) -> list[Array]: ...

    def key_counts(self) -> KeyCounts: ...

    def statistics(self, terms: Array) -> Statistics: ...

    def words(self, patterns: Sequence[WordPattern]) -> list[Counter[str]]: ...

    def sparse(
        self, query: KeywordQuery, statistics: Statistics, formula: Formula, cutoff: Cutoff
    ) -> Candidates: ...

    def proximity(self, query: KeywordQuery, weights: Array, found: Candidates) -> Array: ...

    def dense(self, vector: Array, cutoff: Cutoff) -> Candidates: ...

    def passages_of(self, ids: Sequence[str]) -> Candidates: ...

    def ids_of(self, found: Candidates) -> Array: ...

    def read(self, found: Candidates) -> list[Hit]: ...

    def vectors(self, found: Candidates) -> Array: ...

    def are_foreign(self, found: Candidates) -> Array: ...

    def are_pending(self, found: Candidates) -> Array: ...

    def shapes(self, terms: Array, address: int) -> Array: ...

    def entry(self, id: str) -> Entry | None: ...


class View:
    """A snapshot under a filter and required phrases. No result depends on what is outside."""

    def __init__(
        self, snapshot: Snapshot, filter: Filter | None, phrases: Sequence[str], shard: int = 0
    ) -> None:
        self.snapshot = snapshot
        self.settings = snapshot.settings
        self.analyzer = snapshot.analyzer
        self.parts = [part.within(filter) if filter else part for part in snapshot.parts]
        self._masks = self._with_phrases(phrases)
        self._firsts = range(shard * SHARD, shard * SHARD + len(self.parts) * PART, PART)
        self.documents = sum(part.documents for part in self.parts)
        self.passages = sum(part.passages for part in self.parts)
        self.foreign = sum(part.foreign for part in self.parts)
        self.pending = sum(part.pending for part in self.parts)

    def map_views(self, function: Callable[..., R], *arguments: Any) -> list[R]:
        """`function(view, *arguments)` for each shard. It must be defined at a module's top."""
        return [function(self, *arguments)]

    def ids(self) -> list[Array]:
        """Those inside the filter, as sorted runs of bytes."""
        return [part.segment.ids[part.live] for part in self.parts]

    def key_counts(self) -> KeyCounts:
        return KeyCounts.of_all(part.key_counts for part in self.parts)

    def strings_at(self, key: str) -> set[str]:
        """A metadata key's values that are text. This reads every document's metadata."""
        metadata = (
            p.segment.metadata(n) for p in self.parts for n in np.flatnonzero(p.live).tolist()
        )
        return {
            each
            for fields in giving_way(metadata)
            for each in values_at(fields, key)
            if isinstance(each, str)
        }

    def lacking(self, keys: Sequence[str]) -> set[str]:
        """Those of the metadata `keys` that no document inside the filter has."""
        missing = set(keys)
        for part in self.parts:
            if missing:
                missing -= part.keys_among(list(missing))
        return missing

    def statistics(self, terms: Array) -> Statistics:
        """Over the passages inside the filter, with or without the required phrases."""
        frequencies = np.zeros(len(terms))
        for part in self.parts:
            part.keywords.count(part.keywords.look_up(terms), frequencies)
        return Statistics(sum_totals([part.keywords.totals for part in self.parts]), frequencies)

    def words(self, patterns: Sequence[WordPattern]) -> list[Counter[str]]:
        """For each pattern, the words inside the filter, and how many passages hold them."""
        found: list[Counter[str]] = [Counter() for _ in patterns]
        for part in self.parts:
            for counts, pattern in zip(found, patterns, strict=True):
                counts += part.keywords.words(part.segment.vocabulary, pattern)  # drops zeros
        return found

    def sparse(
        self, query: KeywordQuery, statistics: Statistics, formula: Formula, cutoff: Cutoff
    ) -> Candidates:
        parts = [part.keywords for part in self.parts]
        numbers = [part.look_up(query.terms) for part in parts]
        weights, totals = query.weights(formula, statistics), statistics.totals

        def best(masks: Masks, k: int) -> RankedList:
            return best_rows(parts, numbers, masks, self._firsts, weights, formula, totals, k)

        return self._top(best, cutoff)

    def proximity(self, query: KeywordQuery, weights: Array, found: Candidates) -> Array:
        return self._gather(found, lambda part, rows: part.keywords.proximity(query, weights, rows))

    def dense(self, vector: Array, cutoff: Cutoff) -> Candidates:
        return self._top(functools.partial(self._nearest, vector), cutoff)

    def passages_of(self, ids: Sequence[str]) -> Candidates:
        """All that the view allows of these documents, in order of (id, start)."""
        found = [np.empty(0, np.int64)]
        for first, part, mask in zip(self._firsts, self.parts, self._masks, strict=True):
            rows = part.segment.rows(part.find(ids).tolist())
            found.append(first + (rows if mask is None else rows[mask[rows]]))
        addresses = np.concatenate(found)
        unsorted = self._candidates(RankedList(addresses, np.zeros(len(addresses), np.float32)))
        return best_first(unsorted, self.ids_of)

    def ids_of(self, found: Candidates) -> Array:
        """The id of each passage's document, as bytes."""
        return self._gather(found, lambda part, rows: part.segment.ids[part.segment.owners[rows]])

    def read(self, found: Candidates) -> list[Hit]:
        """Hits without their scores and legs. A document's metadata is decoded once."""
        hits = []
        heads: dict[int, Head] = {}
        for (part, row), document in zip(self._rows(found), found.documents.tolist(), strict=True):
            segment = self.parts[part].segment
            head = heads.get(document) or heads.setdefault(document, segment.head(row))
            hits.append(segment.hit(row, head))
        return hits

    def vectors(self, found: Candidates) -> Array:
        """A row for each; zeros for a passage without a vector."""
        vectors = np.zeros((len(found), self.settings.space.dimension or 0), np.float32)
        for vector, (part, row) in zip(vectors, self._rows(found), strict=True):
            if (segment := self.parts[part].segment).has_vector[row]:
                vector[:] = segment.vector(row)
        return vectors

    def are_foreign(self, found: Candidates) -> Array:
        return self._gather(found, lambda part, rows: part.segment.foreign[rows])

    def are_pending(self, found: Candidates) -> Array:
        return self._gather(found, lambda part, rows: part.segment.is_pending[rows])

    def shapes(self, terms: Array, address: int) -> Array:
        part, row = divmod(address % SHARD, PART)
        return self.parts[part].keywords.shapes(terms, row)

    def entry(self, id: str) -> Entry | None:
        """A whole document with its passages."""
        for part in self.parts:
            for document in part.find([id]):
                return part.segment.entry(document)
        return None

    def profiles(
        self, terms: Array, weights: Array, documents: Array, most: int, any_size: bool
    ) -> list[Profiles]:
        """Of `documents`, and of the `most` whose names hold the most weight, part by part.

        Documents of one passage are left out, unless `any_size`.
        """
        parts = [part.whole_documents for part in self.parts]
        masks = [part.live if any_size else part.has_several_passages for part in parts]
        names = [part.names for part in parts]
        numbers, totals = [each.look_up(terms) for each in names], Totals(self.documents)
        named = best_rows(names, numbers, masks, self._firsts, weights, PRESENCE, totals, most).ids
        profiles = []
        for first, part, mask in zip(self._firsts, self.parts, masks, strict=True):
            found = part.segment.owners[_rows_from(first, documents)]
            if chosen := {*found[mask[found]].tolist(), *_rows_from(first, named).tolist()}:
                profiles.append(part.whole_documents.profiles(terms, np.array([*chosen]), first))
        return profiles

    def document_counts(self, terms: Array, documents: Array) -> tuple[Array, Array]:
        """`LiveDocuments.counts`, with zeros for other shards' `documents`, and its frequencies."""
        counts = np.zeros((len(documents), 2, len(terms)), np.int32)
        frequencies = np.zeros((2, len(terms)))
        for first, part in zip(self._firsts, self.parts, strict=True):
            here = documents // PART == first // PART
            numbers = part.segment.owners[documents[here] - first]
            counts[here] = part.whole_documents.counts(terms, numbers, frequencies)
        return counts, frequencies

    def only(self, document: int) -> "View":
        """This view, in which the legs find passages of one document alone."""
        view = copy.copy(self)
        view._masks = []
        for first, part, mask in zip(self._firsts, self.parts, self._masks, strict=True):
            narrower = np.zeros(part.keywords.size, np.bool_)
            if first <= document < first + PART:
                rows = part.segment.rows_around(document - first)
                narrower[rows] = True if mask is None else mask[rows]
            view._masks.append(narrower)
        return view

    def _with_phrases(self, phrases: Sequence[str]) -> Masks:
        parsed = [parse_query(self.analyzer, phrase) for phrase in phrases]
        if not all(len(phrase.sequence) for phrase in parsed):
            raise InputError("a required phrase must hold at least one word")
        masks = []
        for part in self.parts:
            mask = part.keywords.allowed
            for phrase in parsed:
                has_phrase = part.keywords.with_phrase(phrase)
                mask = has_phrase if mask is None else mask & has_phrase
            masks.append(mask)
        return masks

    def _nearest(self, vector: Array, allowed: Masks, k: int) -> RankedList:
        scanners, masks, first_ids = [], [], []
        for first, part, mask in zip(self._firsts, self.parts, allowed, strict=True):
            for scanner, held in part.segment.scanners():
                scanners.append(scanner)
                masks.append(mask if held is None else held if mask is None else mask & held)
                first_ids.append(first)
        return nearest(scanners, masks, first_ids, vector, k)

    def _top(self, best: Callable[[Masks, int], RankedList], cutoff: Cutoff) -> Candidates:
        """Until the list is deep enough, search again without documents that have `most` hits."""

        def search(masks: Masks, size: int) -> Candidates:
            found = self._candidates(best(masks, size))
            return (best_first(found, self.ids_of) if len(self.parts) > 1 else found)[:size]

        depth, most, head = cutoff
        if most is None or self.passages == self.documents:
            return search(self._masks, max(depth, head))
        surplus = min(2.0, 1.1 * self.passages / self.documents)  # so one search is usually enough
        size, masks = max(int(surplus * depth), head), self._masks
        first = latest = search(masks, size)
        kept = first.per_document(most)
        while len(latest) == size and len(kept) < depth:
            masks = self._without(masks, kept, most)
            latest = search(masks, size)
            kept = best_first(join([kept, latest]), self.ids_of).per_document(most)
        top = first[:head]
        return join([top, kept[positions(top.addresses, kept.addresses) < 0]])

    def _without(self, masks: Masks, taken: Candidates, most: int) -> Masks:
        """`masks` less the `taken` passages, and less each document that has `most` of those."""
        narrower = [
            np.ones(part.keywords.size, np.bool_) if mask is None else mask.copy()
            for part, mask in zip(self.parts, masks, strict=True)
        ]
        times = Counter(documents := taken.documents.tolist())
        for (part, row), document in zip(self._rows(taken), documents, strict=True):
            rows = self.parts[part].segment.rows_around(row) if times[document] >= most else row
            narrower[part][rows] = False
        return list(narrower)

    def _candidates(self, ranked: RankedList) -> Candidates:
        found = Candidates(ranked.ids, ranked.ids, ranked.scores.astype(np.float64))
        if self.passages > self.documents:
            found.documents = ranked.ids - self._gather(found, _passages_before)
        return found

    def _rows(self, found: Candidates) -> list[tuple[int, int]]:
        """Each passage's part and row."""
        return [divmod(address % SHARD, PART) for address in found.addresses.tolist()]

    def _gather(self, found: Candidates, read: Callable[[Part, Array], Array]) -> Array:
        """A value for each passage, from `read(part, rows)` of the parts that they are in."""
        if len(self.parts) == 1:
            return read(self.parts[0], found.addresses - self._firsts[0])
        if not found:
            return np.empty(0, np.bool_)
        order = found.addresses.argsort()
        addresses = found.addresses[order]
        edges = [*addresses.searchsorted(self._firsts).tolist(), len(addresses)]
        pieces = zip(self.parts, self._firsts, edges, edges[1:], strict=False)
        values = np.concatenate(
            [read(part, addresses[at:end] - first) for part, first, at, end in pieces if at < end]
        )
        values[order] = values.copy()
        return values


def _rows_from(first: int, addresses: Array) -> Array:
    """The rows of those that are in the part whose first address this is."""
    rows: Array = addresses[addresses // PART == first // PART] - first
    return rows


def _passages_before(part: Part, rows: Array) -> Array:
    """In the same document."""
    before: Array = rows - part.segment.first_rows[part.segment.owners[rows]]
    return before
