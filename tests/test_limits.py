import sys

import numpy as np
import pytest
from conftest import WordEncoder

from hybrid_retriever import Document, HybridRetriever, limits
from hybrid_retriever.errors import InputError, ModelError

NAN = float("nan")


@pytest.fixture
def retriever(tmp_path):
    with HybridRetriever(tmp_path, model=WordEncoder(dimension=3)) as retriever:
        retriever.add(Document("oak desk", "a", metadata={"n": 1}))
        yield retriever
        assert retriever.get("a").text == "oak desk"


def nested(key, depth, core):
    for _ in range(depth):
        core = {key: core}
    return core


def endless():
    loop = {}
    loop["$not"] = loop
    return loop


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        (lambda: {"text": "x" * (limits.DOCUMENT_CHARACTERS + 1)}, "limit is 100,000,000"),
        (lambda: {"title": "x" * (limits.TITLE_CHARACTERS + 1)}, "title.*limit is 10,000"),
        (lambda: {"id": "é" * 513}, "1,024 bytes"),
        (lambda: {"id": 10**2000}, "an id.*limit is 1,024"),
        (lambda: {"id": "a\0"}, "no NUL"),
        (lambda: {"metadata": {"k": ["x" * 10**6] * 11}}, "metadata.*limit is 10,000,000"),
        (lambda: {"metadata": nested("k", 34, 1)}, "more than 32 deep"),
        (lambda: {"metadata": endless()}, "more than 32 deep"),
        (lambda: {"text": "ab\ud800"}, "text has a lone surrogate at character 2"),
        (lambda: {"title": "\udfff"}, "title has a lone surrogate"),
        (lambda: {"id": "\udfff"}, "id has a lone surrogate"),
        (lambda: {"metadata": {"\udfff": 1}}, "metadata has a lone surrogate"),
        (lambda: {"embedding": [1, NAN, 0]}, "NaN"),
        (lambda: {"embedding": [1, float("inf"), 0]}, "infinity"),
        (lambda: {"embedding": [0, 0, 0]}, "all zeros"),
        (lambda: {"embedding": []}, "non-empty"),
        (lambda: {"embedding": "123"}, "list of numbers"),
        (lambda: {"embedding": [[1, 2, 3]] * 2}, "one vector"),
        (lambda: {"embedding": [1, 2]}, "'b' has 2 dimensions; the index has 3"),
    ],
)
def test_a_document_past_a_limit_is_refused(retriever, fields, named):
    with pytest.raises(InputError, match=named):
        retriever.add([Document("changed", "a"), {"id": "b", "text": "rug", **fields()}])
    assert len(retriever) == 1


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"query": "x" * (limits.QUERY_CHARACTERS + 1)}, "limit is 1,000,000"),
        ({"query": "oak\ud800"}, "lone surrogate"),
        ({"query": None}, "must be a string"),
        *(({"k": k}, "k must be") for k in (limits.HITS + 1, -1, 2.5, True, "3", np.arange(2))),
        ({"k1": 10**400}, "k1 must be"),
        ({"filter": nested("$not", 33, {"n": 1})}, "more than 32 deep"),
        ({"filter": {"n": nested("$not", 33, {"$eq": 1})}}, "more than 32 deep"),
        ({"filter": endless()}, "more than 32 deep"),
        ({"filter": {"." * 1025: 1}}, "limit is 1,024"),
        ({"embedding": [1, NAN, 0]}, "NaN"),
        ({"embedding": [0, 0, 0]}, "all zeros"),
        ({"embedding": []}, "non-empty"),
        ({"embedding": [1, 2]}, "2 dimensions; the index has 3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_search_past_a_limit_is_refused(retriever, arguments, named):
    with pytest.raises(InputError, match=named):
        retriever.search(**{"query": "oak", **arguments})


def test_input_at_the_limits_works(retriever):
    deep = nested("k", limits.NESTING, "bottom")
    document = Document("rug", "é" * 512, "t" * limits.TITLE_CHARACTERS, deep)
    retriever.add(document)
    assert retriever.get(document.id) == document
    filter = nested("$not", limits.NESTING, {".".join("k" * limits.NESTING): "bottom"})
    assert [hit.id for hit in retriever.search("rug", limits.HITS, filter=filter)] == [document.id]
    assert len(retriever.search("oak", filter={"n": {"$in": list(range(20_000))}})) == 1
    query = " ".join(f"word{n}" for n in range(9_999)) + " oak"
    assert [hit.id for hit in retriever.search(query, mode="sparse")] == ["a"]


@pytest.mark.parametrize("vector", [[1, NAN, 0], [0, 0, 0], [], [1, 2]])
def test_an_encoders_bad_vector_is_refused(retriever, tmp_path, vector):
    encoder = WordEncoder(dimension=3)
    encoder.encode_queries = lambda texts: [vector] * len(texts)
    faulty = HybridRetriever(tmp_path, model=encoder)
    for use in (faulty.add, faulty.search):
        with pytest.raises(ModelError, match="'words'"):
            use("rug")
    assert len(retriever) == 1


def test_nul_is_kept_and_separates_words(retriever):
    document = Document("wool\0rug\0", "b", "\0", {"k\0": "\0"})
    retriever.add(document)
    retriever.reindex()
    [hit] = retriever.search("\0rug", mode="sparse")
    assert retriever.get("b") == document
    assert (hit.text, hit.title, hit.metadata) == (document.text, "\0", document.metadata)


def test_a_document_without_spaces_takes_linear_work():
    """Work is counted in calls, which unlike time does not vary."""

    def calls(size):
        retriever, events = HybridRetriever(model=None), []
        text = "needle," + "x" * size + ",thread"
        sys.setprofile(lambda *event: events.append(None))
        try:
            retriever.add(Document(text, "long"))
        finally:
            sys.setprofile(None)
        assert retriever.get("long").text == text
        assert [hit.id for hit in retriever.search("thread")] == ["long"]
        return len(events)

    calls(10_000)
    assert calls(240_000) < 4.5 * calls(60_000)
