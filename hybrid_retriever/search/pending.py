"""Searching while some passages still wait for their vectors."""

from contextlib import suppress

import numpy as np

from hybrid_retriever.documents import Array, Passage
from hybrid_retriever.errors import InputError
from hybrid_retriever.models.base import TextRefused
from hybrid_retriever.search.candidates import Candidates
from hybrid_retriever.search.corpus import Corpus
from hybrid_retriever.search.legs import Leg
from hybrid_retriever.search.request import Request

REMEDIES = "call catch_up()", "run `hybrid-retriever index` on the index"


def notice(corpus: Corpus, request: Request) -> str:
    """The warning about pending passages. Raises if a dense search has no vector to search."""
    if not (corpus.pending and request.runs("dense")):
        return ""
    cause = f"{corpus.pending:,} of {corpus.passages:,} passages are not embedded yet"
    if request.mode != "dense":
        return f"{cause}, and only keywords find them."
    if corpus.pending == corpus.passages or not corpus.settings.space.dimension:
        raise InputError.with_advice(f"{cause}, so a dense search can find nothing; ", *REMEDIES)
    return f"{cause}, and a dense search leaves them out."


def adjust_for_pending(corpus: Corpus, sparse: Leg, dense: Leg) -> list[Leg]:
    """The lists to fuse. Unadjusted, any passage with a vector would beat those without one."""
    if not dense.found:
        return [sparse, dense]
    share = 1 - corpus.pending / corpus.passages
    weight = dense.weight * share**2  # the model can order only the pairs that both have a vector
    scale = (sparse.weight + dense.weight) / (sparse.weight + weight)  # the sum stays the same
    sparse, weight = sparse._replace(weight=sparse.weight * scale), weight * scale
    # A pending passage has its keyword rank in place of a dense one.
    at = np.flatnonzero(corpus.are_pending(sparse.found))
    name = f"{dense.name}:pending"
    substitutes = Leg(name, weight, sparse.found[at], sparse.ranks[at], sparse.by_document)
    # The others take the ranks that are left. Rank r among a share of all is at best r / share.
    at = np.flatnonzero(substitutes.positions(dense.found) < 0)
    left = np.setdiff1d(np.arange(1, len(sparse.found) + len(at) + 1), substitutes.ranks)
    ranks = np.maximum(left[: len(at)], np.rint(dense.ranks[at] / share).astype(int))
    return [sparse, dense._replace(weight=weight, found=dense.found[at], ranks=ranks), substitutes]


def vectors_of(corpus: Corpus, request: Request, passages: Candidates, most: int) -> Array:
    """`corpus.vectors`, with the first `most` that are pending embedded on the spot."""
    vectors = corpus.vectors(passages)
    if not request.embedder:
        return vectors
    rows = np.flatnonzero(corpus.are_pending(passages))[:most]
    if not len(rows):
        return vectors
    chunker = request.embedder.chunker()
    texts = [
        chunker.encoder_input_of(
            hit.title, Passage(0, 0, hit.headings, table_header=hit.table_header), hit.text
        )
        for hit in corpus.read(passages[rows])
    ]
    embed = request.embedder.embed_unless_down if request.may_fall_back else request.embedder.embed
    made = None
    with suppress(TextRefused):
        made = embed(texts, corpus.settings.space, queries=False)
    if made is None:  # they stay zeros, which are like no other passage
        return vectors
    if not vectors.size:  # the index has no vector yet, and so no dimension
        vectors = np.zeros((len(passages), made.shape[1]), np.float32)
    vectors[rows] = made
    return vectors
