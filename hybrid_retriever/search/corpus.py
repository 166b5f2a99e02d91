"""What a search needs of an index, and `View`, which provides it from one snapshot."""

import copy
import functools
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import count, repeat
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from hybrid_retriever.dense.scan import nearest
from hybrid_retriever.documents import Array, Hit, RankedList
from hybrid_retriever.errors import InputError
from hybrid_retriever.filters.key_counts import KeyCounts
from hybrid_retriever.filters.language import Filter
from hybrid_retriever.filters.values import values_at
from hybrid_retriever.metadata.encoding import decode_metadata
from hybrid_retriever.origin import Origin
from hybrid_retriever.settings import Settings
from hybrid_retriever.sparse.formula import Formula, Statistics, Totals
from hybrid_retriever.sparse.postings import WordPattern
from hybrid_retriever.sparse.query import KeywordQuery, parse_query
from hybrid_retriever.sparse.scoring import best_rows, sum_totals
from hybrid_retriever.sparse.whole_documents import Profiles
from hybrid_retriever.store.segment import Entry
from hybrid_retriever.store.snapshot import Snapshot
from hybrid_retriever.text.analyzers import Analyzer

R = TypeVar("R")

PART = 1 << 32  # a row's id in a ranked list is its part's number times this, plus the row
PRESENCE = Formula(k1=0)  # a term counts once, in a text of any length

Masks: TypeAlias = list[Array | None]  # for each part, the rows that may be returned


class Candidate(NamedTuple):
    """A passage in a leg's list. Tuples sort best first, with ties by (id, start)."""

    negated_score: float
    id: bytes
    start: int
    part: int
    row: int

    @property
    def score(self) -> float:
        return -self.negated_score

    def with_score(self, score: float) -> "Candidate":
        return self._replace(negated_score=-score)


class Cutoff(NamedTuple):
    """A leg lists `depth` passages, at most `most` of a document, and always its best `head`."""

    depth: int
    most: int | None = None
    head: int = 0


def per_document(candidates: Sequence[Candidate], most: int | None) -> Sequence[Candidate]:
    """`candidates` with at most `most` of each document."""
    if most is None:
        return candidates
    if most == 1:
        first: dict[bytes, Candidate] = {}
        for candidate in candidates:
            first.setdefault(candidate.id, candidate)
        return list(first.values())
    seen: defaultdict[bytes, Iterator[int]] = defaultdict(count)
    return [candidate for candidate in candidates if next(seen[candidate.id]) < most]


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
    ) -> list[Candidate]: ...

    def proximity(
        self, query: KeywordQuery, weights: Array, candidates: Sequence[Candidate]
    ) -> list[float]: ...

    def dense(self, vector: Array, cutoff: Cutoff) -> list[Candidate]: ...

    def passages_of(self, ids: Sequence[str]) -> list[Candidate]: ...

    def read(self, candidates: Sequence[Candidate]) -> list[Hit]: ...

    def vectors(self, candidates: Sequence[Candidate]) -> Array: ...

    def are_foreign(self, candidates: Sequence[Candidate]) -> list[bool]: ...

    def are_pending(self, candidates: Sequence[Candidate]) -> list[bool]: ...

    def shapes(self, terms: Array, candidate: Candidate) -> Array: ...

    def entry(self, id: str) -> Entry | None: ...


class View:
    """A snapshot under a filter and required phrases. No result depends on what is outside."""

    def __init__(self, snapshot: Snapshot, filter: Filter | None, phrases: Sequence[str]) -> None:
        self.snapshot = snapshot
        self.settings = snapshot.settings
        self.analyzer = snapshot.analyzer
        self.parts = [part.within(filter) if filter else part for part in snapshot.parts]
        self._masks = self._with_phrases(phrases)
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
            each for fields in metadata for each in values_at(fields, key) if isinstance(each, str)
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
    ) -> list[Candidate]:
        parts = [part.keywords for part in self.parts]
        numbers = [part.look_up(query.terms) for part in parts]
        weights, totals = query.weights(formula, statistics), statistics.totals

        def best(masks: Masks, k: int) -> RankedList:
            return best_rows(parts, numbers, masks, count(0, PART), weights, formula, totals, k)

        return self._top(best, cutoff)

    def proximity(
        self, query: KeywordQuery, weights: Array, candidates: Sequence[Candidate]
    ) -> list[float]:
        *_, parts, rows = zip(*candidates, strict=True)
        owners, all_rows, result = np.array(parts), np.array(rows), np.empty(len(rows))
        for number in set(parts):
            here = owners == number
            result[here] = self.parts[number].keywords.proximity(query, weights, all_rows[here])
        return result.tolist()

    def dense(self, vector: Array, cutoff: Cutoff) -> list[Candidate]:
        return self._top(functools.partial(self._nearest, vector), cutoff)

    def passages_of(self, ids: Sequence[str]) -> list[Candidate]:
        """All that the view allows of these documents, in order of (id, start)."""
        found = [np.empty(0, np.int64)]
        for number, (part, mask) in enumerate(zip(self.parts, self._masks, strict=True)):
            rows = part.segment.rows(part.find(ids).tolist())
            found.append(number * PART + (rows if mask is None else rows[mask[rows]]))
        addresses = np.concatenate(found)
        return self._candidates(RankedList(addresses, np.zeros(len(addresses), np.float32)))

    def read(self, candidates: Sequence[Candidate]) -> list[Hit]:
        """Hits without their scores and legs. A document's metadata is decoded once."""
        hits = []
        heads: dict[bytes, tuple[str, dict[str, Any], Origin | None]] = {}
        for _, id, _, part, row in candidates:
            segment = self.parts[part].segment
            if id not in heads:
                title, stored = segment.head(row)
                heads[id] = title, *decode_metadata(stored)
            title, metadata, origin = heads[id]
            (start, end, headings, page, lines, anchor, header, *_), text = segment.read(row)
            hit = Hit(id.decode(), text, start, end, title, {**metadata}, headings, page, 0, {})
            hit.lines, hit.anchor, hit.table_header, hit.origin = lines, anchor, header, origin
            hit.revision = segment.revision(row)
            hits.append(hit)
        return hits

    def vectors(self, candidates: Sequence[Candidate]) -> Array:
        """A row for each; zeros for a passage without a vector."""
        vectors = np.zeros((len(candidates), self.settings.space.dimension or 0), np.float32)
        for vector, candidate in zip(vectors, candidates, strict=True):
            if (segment := self.parts[candidate.part].segment).has_vector[candidate.row]:
                vector[:] = segment.vector(candidate.row)
        return vectors

    def are_foreign(self, candidates: Sequence[Candidate]) -> list[bool]:
        return [bool(self.parts[each.part].segment.foreign[each.row]) for each in candidates]

    def are_pending(self, candidates: Sequence[Candidate]) -> list[bool]:
        return [bool(self.parts[each.part].segment.is_pending[each.row]) for each in candidates]

    def shapes(self, terms: Array, candidate: Candidate) -> Array:
        return self.parts[candidate.part].keywords.shapes(terms, candidate.row)

    def entry(self, id: str) -> Entry | None:
        """A whole document with its passages."""
        for part in self.parts:
            for document in part.find([id]):
                return part.segment.entry(document)
        return None

    def profiles(
        self, terms: Array, weights: Array, ids: Sequence[bytes], most: int, any_size: bool
    ) -> list[Profiles]:
        """Of `ids`, and of the `most` documents whose names hold the most weight, part by part.

        Documents of one passage are left out, unless `any_size`.
        """
        parts = [part.whole_documents for part in self.parts]
        masks = [part.live if any_size else part.has_several_passages for part in parts]
        names = [part.names for part in parts]
        numbers, totals = [each.look_up(terms) for each in names], Totals(self.documents)
        named = best_rows(names, numbers, masks, count(0, PART), weights, PRESENCE, totals, most)
        owners, rows = np.divmod(named.ids, PART)
        profiles = []
        for number, (part, mask) in enumerate(zip(self.parts, masks, strict=True)):
            found = part.segment.find_encoded(ids)
            if documents := {*found[mask[found]].tolist(), *rows[owners == number].tolist()}:
                profiles.append(part.whole_documents.profiles(terms, np.array([*documents])))
        return profiles

    def document_frequencies(self, terms: Array) -> Array:
        """Two rows: how many documents hold each term in their name, and in any passage."""
        frequencies = np.zeros((2, len(terms)))
        for part in self.parts:
            part.whole_documents.count(terms, frequencies)
        return frequencies

    def only(self, id: bytes) -> "View":
        """This view, in which the legs find passages of one document alone."""
        view = copy.copy(self)
        view._masks = []
        for part, mask in zip(self.parts, self._masks, strict=True):
            narrower = np.zeros(part.keywords.size, np.bool_)
            narrower[part.segment.rows(part.find([id.decode()]).tolist())] = True
            view._masks.append(narrower if mask is None else narrower & mask)
        return view

    def _with_phrases(self, phrases: Sequence[str]) -> Masks:
        parsed = [parse_query(self.analyzer, phrase) for phrase in phrases]
        if not all(phrase.sequence for phrase in parsed):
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
        for number, (part, mask) in enumerate(zip(self.parts, allowed, strict=True)):
            for scanner, held in part.segment.scanners():
                scanners.append(scanner)
                masks.append(mask if held is None else held if mask is None else mask & held)
                first_ids.append(number * PART)
        return nearest(scanners, masks, first_ids, vector, k)

    def _top(self, best: Callable[[Masks, int], RankedList], cutoff: Cutoff) -> list[Candidate]:
        """Until the list is deep enough, search again without documents that have `most` hits."""
        depth, most, head = cutoff
        if most is None or self.passages == self.documents:
            size = max(depth, head)
            return self._candidates(best(self._masks, size))[:size]
        surplus = min(2.0, 1.1 * self.passages / self.documents)  # so one search is usually enough
        size, masks = max(int(surplus * depth), head), self._masks
        first = latest = self._candidates(best(masks, size))[:size]
        kept = per_document(first, most)
        while len(latest) == size and len(kept) < depth:
            masks = self._without(masks, kept, most)
            latest = self._candidates(best(masks, size))[:size]
            kept = per_document(sorted([*kept, *latest]), most)
        top = first[:head]
        return [*top, *kept[bisect_right(kept, top[-1]) if top else 0 :]]

    def _without(self, masks: Masks, taken: Sequence[Candidate], most: int) -> Masks:
        """`masks` less the `taken` passages, and less each document that has `most` of those."""
        narrower = [
            np.ones(part.keywords.size, np.bool_) if mask is None else mask.copy()
            for part, mask in zip(self.parts, masks, strict=True)
        ]
        times = Counter(each.id for each in taken)
        for _, id, _, part, row in taken:
            rows = self.parts[part].segment.rows_around(row) if times[id] >= most else row
            narrower[part][rows] = False
        return list(narrower)

    def _candidates(self, found: RankedList) -> list[Candidate]:
        numbers, all_rows = np.divmod(found.ids, PART)
        present = set(numbers.tolist())
        candidates: list[Candidate] = []
        for number in present:
            here = numbers == number if len(present) > 1 else slice(None)
            segment, rows = self.parts[number].segment, all_rows[here]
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
