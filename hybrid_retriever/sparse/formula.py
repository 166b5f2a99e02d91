"""BM25F over two fields: a passage's body, and its title with its headings."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hybrid_retriever import limits
from hybrid_retriever.documents import Array


class Totals(NamedTuple):
    """Sums over live passages. Those of segments, or of shards, add up."""

    passages: int = 0
    body_length: int = 0
    title_length: int = 0
    titled: int = 0


class Statistics(NamedTuple):
    """All that scoring needs to know of the whole collection, for one query's terms."""

    totals: Totals
    frequencies: Array


@dataclass(frozen=True)
class Formula:
    k1: float = 1.2
    b: float = 0.75
    title_weight: float = 2.0
    title_b: float = 0.75
    idf: float = 1.0  # an exponent: 0.5 dampens IDF, and 0 turns it off
    proximity: float = 0.25

    def __post_init__(self) -> None:
        for name in Formula.__annotations__:
            most = 1 if name in ("b", "title_b", "idf") else 1000
            object.__setattr__(self, name, limits.number(name, getattr(self, name), most=most))

    def idf_values(self, statistics: Statistics) -> Array:
        """Lucene's IDF, ln(1 + (N - n + 0.5) / (n + 0.5)), which is never negative."""
        values: Array = np.log((statistics.totals.passages + 1) / (statistics.frequencies + 0.5))
        return values if self.idf == 1 else values**self.idf

    def length_factors(self, lengths: Array, totals: Totals) -> Array:
        """For rows of (body length, title length), what each field's term count is divided by."""
        averages = (
            totals.body_length / totals.passages if totals.body_length else 1,
            totals.title_length / totals.titled if totals.titled else 1,
        )
        b = np.array([self.b, self.title_b])
        factors: Array = 1 - b + b * lengths / averages
        return factors

    def saturation(self, shapes: Array, totals: Totals) -> Array:
        """A term's score before IDF, for rows of (body tf, title tf, body and title length)."""
        tiny = 1e-30  # where a divisor is zero, so is the count
        body, title = (shapes[:, :2] / (self.length_factors(shapes[:, 2:], totals) + tiny)).T
        count = body + self.title_weight * title
        saturation: Array = count * (self.k1 + 1) / (count + self.k1 + tiny)
        return saturation
