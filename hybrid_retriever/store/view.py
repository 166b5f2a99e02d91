"""A snapshot as one search sees it: through its filter and its required phrases."""

import functools
from collections.abc import Callable, Sequence
from itertools import count, repeat
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from hybrid_retriever.dense.scan import nearest
from hybrid_retriever.documents import Array, Hit, RankedList
from hybrid_retriever.errors import InputError
from hybrid_retriever.sparse.formula import Formula, Statistics
from hybrid_retriever.sparse.query import KeywordQuery, parse_query
from hybrid_retriever.sparse.scoring import best_rows
from hybrid_retriever.store.filters import Filter
from hybrid_retriever.store.metadata import decode_metadata
from hybrid_retriever.store.segment import Entry
from hybrid_retriever.store.snapshot import Part, Snapshot

F = TypeVar("F", bound=Callable[..., Any])

PART = 1 << 32  # a row's id in a ranked list is its part's number times this, plus the row


class Candidate(NamedTuple):
    """A passage in a leg's list. Tuples sort best first, with ties by (id, start)."""

    loss: float  # the score, negated
    id: bytes
    start: int
    part: int
    row: int


def _naming_damage(method: F) -> F:
    """Large files are not verified as they open. If reading one goes wrong, find out why."""

    @functools.wraps(method)
    def guarded(view: "View", *arguments: Any) -> Any:
        try:
            return method(view, *arguments)
        except InputError:
            raise
        except (LookupError, ValueError, TypeError, OverflowError, MemoryError):
            for part in view.snapshot.parts:
                view.verify(part)
            raise

    return cast(F, guarded)


class View:
    def __init__(
        self,
        snapshot: Snapshot,
        verify: Callable[[Part], object],
        filter: Filter | None,
        phrases: Sequence[str],
    ) -> None:
        self.snapshot = snapshot
        self.verify = verify
        self.settings = snapshot.settings
        self.analyzer = snapshot.analyzer
        self._parts = snapshot.parts
        self._masks = self._make_masks(filter, phrases)

    @property
    def documents(self) -> int:
        return self.snapshot.documents

    @property
    def passages(self) -> int:
        return self.snapshot.totals.passages

    @property
    def foreign(self) -> int:
        """How many passages are in a language that the model does not read."""
        return sum(part.foreign for part in self._parts)

    @_naming_damage
    def statistics(self, terms: Array) -> Statistics:
        """Over all live passages: a filter chooses passages, but does not change their scores."""
        frequencies = np.zeros(len(terms))
        for part in self._parts:
            part.keywords.look_up(terms, frequencies)
        return Statistics(self.snapshot.totals, frequencies)

    @_naming_damage
    def sparse(
        self, query: KeywordQuery, statistics: Statistics, formula: Formula, depth: int
    ) -> list[Candidate]:
        parts = [part.keywords for part in self._parts]
        numbers = [part.look_up(query.terms) for part in parts]
        weights, totals = query.weights(formula, statistics), statistics.totals
        first_ids = count(0, PART)
        found = best_rows(parts, numbers, self._masks, first_ids, weights, formula, totals, depth)
        return self._candidates(found)[:depth]

    @_naming_damage
    def closeness(
        self, query: KeywordQuery, weights: Array, candidates: Sequence[Candidate]
    ) -> list[float]:
        *_, parts, rows = zip(*candidates, strict=True)
        owners, all_rows, result = np.array(parts), np.array(rows), np.empty(len(rows))
        for number in set(parts):
            here = owners == number
            result[here] = self._parts[number].keywords.closeness(query, weights, all_rows[here])
        return result.tolist()

    @_naming_damage
    def dense(self, vector: Array, depth: int) -> list[Candidate]:
        masks = {}
        for number, (part, mask) in enumerate(zip(self._parts, self._masks, strict=True)):
            if part.lacks_vectors:
                mask = part.segment.has_vector if mask is None else mask & part.segment.has_vector
            if part.segment.scanner.dimension:
                masks[number] = mask
        scanners = [self._parts[number].segment.scanner for number in masks]
        found = nearest(scanners, [*masks.values()], [n * PART for n in masks], vector, depth)
        return self._candidates(found)[:depth]

    @_naming_damage
    def passages_of(self, ids: Sequence[str]) -> list[Candidate]:
        """All that the view allows of these documents, in order of (id, start)."""
        found = [np.empty(0, np.int64)]
        for number, (part, mask) in enumerate(zip(self._parts, self._masks, strict=True)):
            rows = part.segment.rows(part.find(ids).tolist())
            found.append(number * PART + (rows if mask is None else rows[mask[rows]]))
        addresses = np.concatenate(found)
        return self._candidates(RankedList(addresses, np.zeros(len(addresses), np.float32)))

    @_naming_damage
    def read(self, candidates: Sequence[Candidate]) -> list[Hit]:
        """Hits without their scores and legs."""
        hits = []
        for _, id, _, part, row in candidates:
            (start, end, headings, page), text, title, stored = self._parts[part].segment.read(row)
            metadata = decode_metadata(stored)
            hits.append(Hit(id.decode(), text, start, end, title, metadata, headings, page, 0, {}))
        return hits

    @_naming_damage
    def vectors(self, candidates: Sequence[Candidate]) -> Array:
        """A row for each; zeros for a passage without a vector."""
        vectors = np.zeros((len(candidates), self.settings.space.dimension or 0), np.float32)
        for vector, candidate in zip(vectors, candidates, strict=True):
            if (segment := self._parts[candidate.part].segment).has_vector[candidate.row]:
                vector[:] = segment.scanner.vectors[candidate.row]
        return vectors

    @_naming_damage
    def shapes(self, terms: Array, candidate: Candidate) -> Array:
        return self._parts[candidate.part].keywords.shapes(terms, candidate.row)

    @_naming_damage
    def entry(self, id: str) -> Entry | None:
        """A whole document with its passages, whatever the filter says."""
        for part in self._parts:
            for document in part.find([id]):
                return part.segment.entry(document)
        return None

    @_naming_damage
    def _make_masks(self, filter: Filter | None, phrases: Sequence[str]) -> list[Array | None]:
        parsed = [parse_query(self.analyzer, phrase) for phrase in phrases]
        if not all(phrase.sequence for phrase in parsed):
            raise InputError("a required phrase must hold at least one word")
        masks = []
        for part in self._parts:
            mask = part.live_rows
            if filter:
                mask = part.matching(filter)
                mask = mask if len(mask) == part.keywords.size else mask.take(part.segment.owners)
            for phrase in parsed:
                holders = part.keywords.with_phrase(phrase)
                mask = holders if mask is None else mask & holders
            masks.append(mask)
        return masks

    def _candidates(self, found: RankedList) -> list[Candidate]:
        numbers, all_rows = np.divmod(found.ids, PART)
        present = set(numbers.tolist())
        candidates: list[Candidate] = []
        for number in present:
            here = numbers == number if len(present) > 1 else slice(None)
            segment, rows = self._parts[number].segment, all_rows[here]
            fields = zip(
                (-found.scores[here]).tolist(),
                segment.ids[segment.owners[rows]].tolist(),
                segment.spans[rows, 0].tolist(),
                repeat(number),
                rows.tolist(),
            )
            candidates += map(tuple.__new__, repeat(Candidate), fields)  # no Python call for each
        candidates.sort()
        return candidates
