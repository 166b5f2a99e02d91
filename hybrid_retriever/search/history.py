"""Adds a chat's earlier turns to its latest question, as far as the question continues them.

The history becomes further terms in the keyword query, and a part of the query's vector. It weighs
more the vaguer the question is, and nothing once the subject has changed.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Reversible, Sequence
from itertools import compress, islice
from typing import Any, NamedTuple

import numpy as np

from hybrid_retriever import limits
from hybrid_retriever.documents import Array
from hybrid_retriever.errors import InputError
from hybrid_retriever.search.corpus import Corpus, Cutoff
from hybrid_retriever.search.query_rewriting import AddedHistory, Query
from hybrid_retriever.sparse.formula import Formula, Statistics
from hybrid_retriever.sparse.query import KeywordQuery
from hybrid_retriever.timing import stage

MOST_TURNS, TURN_CHARACTERS = 4, 1000  # that are read
RERANKED_CHARACTERS = 150  # of a turn, which leaves a reranker room for the passage
DECAY = 0.6  # for each turn further back
ASSISTANT_WEIGHT = 0.5  # beside the user's
# What the history adds at a weight of 1: to its best passage's BM25, so many times what the rarest
# word would; and to the question's vector, this much of its own.
KEYWORD_BONUS, VECTOR_BONUS = 2.0, 0.6
USUAL_FLATNESS = 0.8  # the distance of a question's nearest passage, over that of its tenth
# Each leg measures a gap between question and history. Past this, continuity falls to 0 within 1.
KEYWORD_GAP, VECTOR_GAP = 0.5, 0.75
# Of a score that a floor may test. The history lifts a follow-up over the floor, but the passages
# that suit the history must not carry a stray question over it.
MOST_HISTORY_SHARE = 0.5

USERS = ("user", "human")
ASSISTANTS = ("assistant", "ai", "model", "agent", "bot", "chatbot", "aimessagechunk")
SKIPPED_ROLES = ("system", "developer", "tool", "function")
FORMS = 'a string, which is the user\'s, or a message, as in {"role": "user", "content": "..."}'


class Turn(NamedTuple):
    role: str  # "user" or "assistant"
    content: str


def read_history(history: Any) -> list[Turn]:
    """The latest turns, oldest first. There is one to spare, as the last may be the question."""
    if history is None or isinstance(history, str):
        history = [history or ""]
    if not isinstance(history, Reversible) or isinstance(history, Mapping | bytes):
        raise InputError(f"history must be a list of turns, not {type(history).__name__}")
    turns = filter(None, map(_read_turn, reversed(history)))
    return list(islice(turns, MOST_TURNS + 1))[::-1]


def turns_before(question: str, history: Sequence[Turn]) -> Sequence[Turn]:
    """The turns that count for `question`. Many programs append it to the chat, and then search."""
    if history and history[-1] == ("user", _shortened(question)):
        history = history[:-1]
    return history[-MOST_TURNS:] if question.strip() else ()


def _read_turn(message: Any) -> Turn | None:
    """From any chat API's message. None if it is not the user's or the assistant's own words."""
    if isinstance(message, str):
        message = ("user", message)
    if isinstance(message, tuple | list) and len(message) == 2:
        message = {"role": message[0], "content": message[1]}
    named = _field(message, "role")
    role = named or _field(message, "type")  # LangChain's name for it
    if not isinstance(role := getattr(role, "value", role), str):
        raise InputError(f"each turn of history must be {FORMS}, not {message!r:.60}")
    if (role := role.lower()) not in USERS + ASSISTANTS:
        if named:  # else it is some other item of a transcript, such as a function call
            limits.refuse_unknown([role], USERS[:1] + ASSISTANTS[:1] + SKIPPED_ROLES, "role")
        return None
    content = _field(message, "content", "parts", "texts")
    if content is None and role in USERS:
        raise InputError(
            f"a user's turn of history needs a content field, which {message!r:.60} lacks"
        )
    text = limits.text("a turn of history", _shortened("\n".join(_texts(content))), TURN_CHARACTERS)
    return Turn("user" if role in USERS else "assistant", text) if text else None


def _texts(content: Any) -> Iterator[str]:
    """Parts without text, such as pictures and tools' results, are left out."""
    for part in content if isinstance(content, list | tuple) else [content]:
        if isinstance(text := part if isinstance(part, str) else _field(part, "text"), str):
            yield text
        elif isinstance(part, int | float | bytes):
            raise InputError(f"a turn's content must be text or a list of parts, not {part!r:.60}")


def _field(item: Any, *names: str) -> Any:
    """The first of these keys, or attributes, that has a value."""
    values = (item.get(n) if isinstance(item, Mapping) else getattr(item, n, None) for n in names)
    return next((value for value in values if value is not None), None)


def _shortened(text: str) -> str:
    """A long turn tends to name its subject first, and to ask its question last."""
    if len(text := text.strip()) <= TURN_CHARACTERS:
        return text
    half = TURN_CHARACTERS // 2
    return f"{text[:half]}\n{text[1 - half :]}"


class History:
    """Earlier turns, each of which has been made a query, as one keyword query and one vector."""

    def __init__(
        self, corpus: Corpus, formula: Formula, turns: Sequence[Turn], queries: Sequence[Query]
    ) -> None:
        self._corpus, self._formula = corpus, formula
        self._transcript = " ".join(turn.content[:RERANKED_CHARACTERS] for turn in turns[::-1])
        terms: Counter[str] = Counter()
        vectors = []
        for age, (turn, query) in enumerate(zip(turns[::-1], queries[::-1], strict=True)):
            weight = DECAY**age * (1 if turn.role == "user" else ASSISTANT_WEIGHT)
            if query.vector is not None:
                vectors.append(weight * query.vector)
            if not (keywords := query.keywords).has_only_stop_words:
                counts = weight * np.minimum(keywords.counts, 2)
                is_held = counts * query.statistics.frequencies > 0
                terms.update(dict(compress(zip(keywords.labels, counts, strict=True), is_held)))
        self._vector = _unit(np.sum(vectors, axis=0)) if vectors else None
        one_passage = Statistics(queries[0].statistics.totals, np.ones(1))
        self._rarest = float(formula.idf_values(one_passage)[0])
        best = self._best_match(KeywordQuery([]).with_terms(terms))
        scale = KEYWORD_BONUS * self._rarest / best if best else 0
        self._terms = {term: scale * count for term, count in terms.items() if best}

    @stage("wording")
    def added_to(self, query: Query, runs: Callable[[str], bool]) -> Query:
        """`query` with the history. Each leg that runs has a say in its weight."""
        excesses, vagueness, vector = [], 1.0, query.vector
        if runs("sparse") and self._terms:
            excesses.append(self._keyword_gap(query.keywords) - KEYWORD_GAP)
        if runs("dense") and vector is not None and self._vector is not None:
            nearest, tenth = self._distances(vector)
            excesses.append((1 - float(vector @ self._vector)) / nearest - VECTOR_GAP)
            vagueness = (nearest / tenth / USUAL_FLATNESS) ** 3
        if not excesses or not (continuity := 1 - float(np.clip(excesses, 0, 1).mean())):
            return query
        weight = continuity * vagueness
        keywords = query.keywords.with_terms({t: weight * n for t, n in self._terms.items()})
        if vector is not None and self._vector is not None:
            vector = _unit(vector + weight * VECTOR_BONUS * self._vector)
        return query._replace(
            keywords=keywords,
            statistics=self._corpus.statistics(keywords.terms),
            vector=vector,
            history=AddedHistory(continuity, weight, query, f"{query.text} {self._transcript}"),
        )

    def _keyword_gap(self, question: KeywordQuery) -> float:
        """How far the best passage for both falls short of the best for each, in rarest words."""
        alone = 0.0 if question.has_only_stop_words else self._best_match(question)
        together = self._best_match(question.with_terms(self._terms))
        return KEYWORD_BONUS - (together - alone) / self._rarest

    def _distances(self, vector: Array) -> tuple[float, float]:
        """To the nearest passage, and to the tenth. In a small index, that would be unrelated."""
        depth = min(10, max(2, self._corpus.passages // 10))
        found = self._corpus.dense(vector, Cutoff(depth))[:depth]
        distances = [max(1 - score, 1e-6) for score in found.scores.tolist()] or [1.0]
        return distances[0], distances[-1]

    def _best_match(self, keywords: KeywordQuery) -> float:
        statistics = self._corpus.statistics(keywords.terms)
        found = self._corpus.sparse(keywords, statistics, self._formula, Cutoff(1))
        return found.scores.item(0) if found else 0.0


def vector_for_floor(query: Query) -> Any:
    """Its product with a passage's vector is the mean of the cosines with and without history."""
    if not query.history:
        return query.vector
    shares = [MOST_HISTORY_SHARE, 1 - MOST_HISTORY_SHARE]
    return np.dot(shares, np.array([query.vector, query.history.alone.vector]))


def _unit(vector: Array) -> Array:
    unit: Array = vector / (np.linalg.norm(vector) or 1)
    return unit
