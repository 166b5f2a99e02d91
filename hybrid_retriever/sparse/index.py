"""The keyword leg on its own."""

from collections.abc import Iterable
from itertools import accumulate, chain, islice, repeat

import numpy as np

from hybrid_retriever import limits
from hybrid_retriever.documents import RankedList
from hybrid_retriever.merge_policy import parts_to_merge
from hybrid_retriever.parallel import map_threads
from hybrid_retriever.sparse.formula import Formula, Statistics, Totals
from hybrid_retriever.sparse.postings import Chunks, Postings, concatenate
from hybrid_retriever.sparse.query import parse_query
from hybrid_retriever.sparse.scoring import LivePostings, best_rows, best_rows_of_each, sum_totals
from hybrid_retriever.text.analyzers import AnalyzerLike, make_analyzer

BATCH = 1 << 20  # texts that are analyzed together, and become one part
RUN = 64  # queries that share one call of the kernel


class BM25Index:
    """Exact BM25 over texts, in memory. A text's id is its row number, in order of addition."""

    def __init__(
        self,
        k1: float = 1.2,
        b: float = 0.75,
        analyzer: AnalyzerLike = "standard",
        language: str | None = "english",
    ) -> None:
        self._formula = Formula(k1, b)
        self._analyzer = make_analyzer(analyzer, language)
        self._state: tuple[list[LivePostings], Totals] = ([], Totals())

    def __len__(self) -> int:
        return self._state[1].passages

    def add(self, texts: str | Iterable[str]) -> None:
        """Append texts, all or none. Threads may search meanwhile, but only one may add."""
        parts = list(self._state[0])
        passages = (
            ("", limits.text(f"text {number}", text, limits.DOCUMENT_CHARACTERS))
            for number, text in enumerate([texts] if isinstance(texts, str) else texts)
        )
        while len((chunks := Chunks.of(self._analyzer, islice(passages, BATCH))).field_ends):
            stream = chunks.tokens(self._analyzer)
            if count := parts_to_merge([*(part.size for part in parts), len(stream.offsets) - 1]):
                merged = [part.postings.stream for part in parts[1 - count :]]
                stream = concatenate([*merged, stream])
                del parts[1 - count :]
            parts.append(LivePostings(Postings.build(stream).in_blocks()))
        self._state = parts, sum_totals([part.totals for part in parts])

    def search(self, query: str, k: int = 10) -> RankedList:
        """The best `k` texts that match at least one term."""
        k = limits.whole_number("k", k)
        text = limits.text("the query", query, limits.QUERY_CHARACTERS)
        parsed = parse_query(self._analyzer, text)
        parts, totals = self._state
        frequencies = np.zeros(len(parsed.terms))
        numbers = [part.look_up(parsed.terms) for part in parts]
        for part, terms in zip(parts, numbers, strict=True):
            part.count(terms, frequencies)
        weights = parsed.weights(self._formula, Statistics(totals, frequencies))
        first_ids = accumulate([part.size for part in parts], initial=0)
        found = best_rows(
            parts, numbers, repeat(None), first_ids, weights, self._formula, totals, k
        )
        return found.head(k)

    def search_many(self, queries: Iterable[str], k: int = 10) -> list[RankedList]:
        k, texts = limits.whole_number("k", k), limits.texts("queries", queries)
        parts, _ = self._state
        if len(parts) != 1:
            return map_threads(lambda query: self.search(query, k), texts)

        def search_run(first: int) -> list[RankedList]:
            run = [parse_query(self._analyzer, text) for text in texts[first : first + RUN]]
            return best_rows_of_each(parts[0], run, self._formula, k)

        return list(chain(*map_threads(search_run, range(0, len(texts), RUN))))
