"""Seeded samples of an index: passages to ask about, and documents to try models on."""

import dataclasses
import random
from collections.abc import Collection, Iterator
from itertools import chain, islice, zip_longest
from typing import NamedTuple

import regex
from xxhash import xxh3_64_intdigest

from hybrid_retriever.documents import Document
from hybrid_retriever.reader import Reader
from hybrid_retriever.text.chunking import Chunker, caption
from hybrid_retriever.text.tokens import estimate_tokens

# Passages are cut anew, and short. Were they the index's own, its model and its chunking would
# win any comparison: only they would return each answer in one piece.
PASSAGE_TOKENS, FEWEST_TOKENS, WINDOW = 150, 12, 512
LETTER = regex.compile(r"[\p{L}\p{M}]")
ONLY_HEADINGS = regex.compile(r"(?:\s*+#+ .*+)+\s*")
LEAST_LETTERS = 0.5  # as a share; the rest are tables of numbers, rules and dumps


class SampledPassage(NamedTuple):
    id: str  # the document's
    caption: str
    text: str  # on one line


def sample_passages(retriever: Reader, count: int, seed: int) -> list[SampledPassage]:
    """One from each document, then a second, and so on. A larger sample begins with a smaller."""
    seen: set[str] = set()
    by_document = (_passages(each, seed, seen)[:count] for each in _shuffled(retriever, seed))
    rounds = zip_longest(*islice(filter(None, by_document), count))
    return list(islice(filter(None, chain.from_iterable(rounds)), count))


def sample_documents(retriever: Reader, kept: Collection[str], characters: int) -> list[Document]:
    """Those in `kept`, and others until they have so many `characters` too."""
    documents, taken = list(filter(None, map(retriever.get, kept))), set(kept)
    for document in _shuffled(retriever, seed=0):
        if characters <= 0:
            break
        if document.id not in taken:
            documents.append(document)
            characters -= len(document.text)
    return documents


def _shuffled(retriever: Reader, seed: int) -> Iterator[Document]:
    """By a hash, so that adding a document leaves the others in their order."""
    ids = sorted(retriever.ids(), key=lambda id: xxh3_64_intdigest(id.encode(), seed))
    return filter(None, map(retriever.get, ids))


def _passages(document: Document, seed: int, seen: set[str]) -> list[SampledPassage]:
    """Those worth a question, in random order. `seen` keeps out what documents repeat."""
    whole = dataclasses.replace(document, embedding=None)  # with one, it would not be cut
    passages = Chunker(estimate_tokens, WINDOW, PASSAGE_TOKENS).split(whole)
    random.Random(f"{seed} {document.id}").shuffle(passages)
    chosen: list[SampledPassage] = []
    for passage in passages:
        written = document.text[passage.start : passage.end]
        if passage.is_contents or (document.markup and ONLY_HEADINGS.fullmatch(written)):
            continue
        text = " ".join(written.split())
        if text not in seen and _is_prose(text):
            seen.add(text)
            name = caption(document.title, passage.headings)
            chosen.append(SampledPassage(document.id, name, text))
    return chosen


def _is_prose(text: str) -> bool:
    has_letters = len(LETTER.findall(text)) >= LEAST_LETTERS * len(text)
    return has_letters and estimate_tokens(text) >= FEWEST_TOKENS and min(text) >= " "
