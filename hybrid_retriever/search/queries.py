"""Turns a search's texts into `Query` objects, with vectors where the search needs them."""

from collections.abc import Sequence

from hybrid_retriever.dense.vectors import unit_vector
from hybrid_retriever.documents import Vector
from hybrid_retriever.models.encoders import Embedder
from hybrid_retriever.search.corpus import Corpus
from hybrid_retriever.search.history import History, turns_before
from hybrid_retriever.search.query_rewriting import Query, rewrite_query
from hybrid_retriever.search.request import Request


def build_queries(
    corpus: Corpus,
    request: Request,
    embedder: Embedder,
    texts: Sequence[str],
    given: Sequence[Vector | None],
) -> list[Query]:
    """`given` has the user's vector for each text, or None. A blank text gets no vector.

    The request's history goes before the first text, and is added to each.
    """
    space, typos = corpus.settings.space, bool(request.typos)
    queries = [rewrite_query(corpus, text, typos) for text in texts]
    vectors = [
        None if each is None else unit_vector("the query's embedding", each, space.dimension)
        for each in given
    ]
    turns = turns_before(texts[0], request.history) if request.history and corpus.passages else ()
    for role, text in turns:  # the user's are corrected as when they were questions
        queries.append(rewrite_query(corpus, text, typos and role == "user"))
        vectors.append(embedder.recent.get(queries[-1].text))
    embeddable = queries if corpus.settings.recipe.model else queries[: len(texts)]
    missing = [i for i, each in enumerate(embeddable) if vectors[i] is None and each.text.strip()]
    if missing and needs_model(corpus, request):
        wanted = [queries[i].text for i in missing]
        if request.may_fall_back:
            made = embedder.embed_unless_down(wanted, space)
        else:
            made = embedder.embed(wanted, space, queries=True)
        if made is None:
            queries = [query._replace(fell_back=True) for query in queries]
        for i, vector in zip(missing, () if made is None else made, strict=False):
            vectors[i] = vector
            embedder.recent.put(queries[i].text, vector)
    if (space.dimension or corpus.pending) and not any(query.fell_back for query in queries):
        queries = [each._replace(vector=v) for each, v in zip(queries, vectors, strict=True)]
    if not turns:
        return queries
    history = History(corpus, request.ranking, turns, queries[len(texts) :])
    return [history.added_to(query, request.runs) for query in queries[: len(texts)]]


def needs_model(corpus: Corpus, request: Request) -> bool:
    """Without a model, hybrid search uses keywords alone, and dense search gets an error."""
    required = request.mode == "dense" or request.min_similarity is not None
    if not corpus.settings.recipe.model:
        return required
    if not corpus.settings.space.dimension:
        return required and corpus.pending > 0
    return required or request.runs("dense")
