"""Turns a search's texts into `Query` objects, with vectors where the search needs them."""

from collections.abc import Sequence

from hybrid_retriever.dense.vectors import unit_vector
from hybrid_retriever.documents import Vector
from hybrid_retriever.models.encoders import Embedder
from hybrid_retriever.search import pipeline
from hybrid_retriever.search.corpus import Corpus
from hybrid_retriever.search.query_rewriting import Query, rewrite_query
from hybrid_retriever.search.request import Request


def build_queries(
    corpus: Corpus,
    request: Request,
    embedder: Embedder,
    texts: Sequence[str],
    given: Sequence[Vector | None],
    overlap_legs: bool = False,
) -> list[Query]:
    """`given` has the user's vector for each text, or None. A blank text gets no vector.

    With `overlap_legs`, the keyword leg starts in another thread while the texts are embedded.
    """
    space = corpus.settings.space
    queries = [rewrite_query(corpus, text, bool(request.typos)) for text in texts]
    vectors = [
        None if each is None else unit_vector("the query's embedding", each, space.dimension)
        for each in given
    ]
    missing = [i for i, text in enumerate(texts) if vectors[i] is None and text.strip()]
    if missing and needs_model(corpus, request):
        if overlap_legs:
            queries = [pipeline.start_sparse_leg(corpus, each, request) for each in queries]
        wanted = [queries[i].text for i in missing]
        if request.may_fall_back:
            made = embedder.embed_unless_down(wanted, space)
        else:
            made = embedder.embed(wanted, space, queries=True)
        if made is None:
            return [query._replace(fell_back=True) for query in queries]
        for i, vector in zip(missing, made, strict=True):
            vectors[i] = vector
    return [
        query._replace(vector=vector if space.dimension or corpus.pending else None)
        for query, vector in zip(queries, vectors, strict=True)
    ]


def needs_model(corpus: Corpus, request: Request) -> bool:
    """Without a model, hybrid search uses keywords alone, and dense search gets an error."""
    required = request.mode == "dense" or request.min_similarity is not None
    if not corpus.settings.recipe.model:
        return required
    if not corpus.settings.space.dimension:
        return required and corpus.pending > 0
    return required or request.runs("dense")
