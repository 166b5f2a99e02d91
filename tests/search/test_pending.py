"""Searching while some passages wait for their vectors."""

import asyncio
import logging

import pytest
from conftest import WordEncoder

from hybrid_retriever import Document, HybridRetriever
from hybrid_retriever.errors import InputError
from hybrid_retriever.evaluation import evaluate, tune

OLD = [Document(f"plum jam w{n}", f"old{n}", metadata={"age": "old"}) for n in range(20)]
NEW = [
    Document("pear jam", "pear", "Pears", {"age": "new"}),
    Document("pear jam", "copy", "Pears", {"age": "new"}),
    Document("pear tart with cream and nuts", "tart", metadata={"age": "new"}),
]


def index(waiting, pending=()):
    retriever = HybridRetriever(model=WordEncoder())
    retriever.add(waiting)
    retriever.add(pending, wait=False)
    return retriever


def ids(hits):
    return [hit.id for hit in hits]


def test_a_pending_passage_is_not_beaten_for_lack_of_a_vector():
    hits = index(OLD, NEW).search("pear jam")
    assert ids(hits[:3]) == ["copy", "pear", "tart"]
    assert hits[0].legs.keys() == {"sparse", "dense:pending"}
    assert hits[3].legs.keys() == {"sparse", "dense"}


@pytest.mark.parametrize("unit", ["passage", "document"])
@pytest.mark.parametrize("embedded", [0, 1])
def test_with_few_vectors_the_order_is_that_of_keywords(unit, embedded):
    retriever = index(OLD[9 : 9 + embedded], OLD + NEW)
    found = retriever.search("jam w3", 8, unit=unit)
    assert ids(found) == ids(retriever.search("jam w3", 8, unit=unit, mode="sparse"))


def test_a_search_says_what_is_pending_inside_its_filter(caplog):
    retriever = index(OLD, NEW)
    caplog.set_level(logging.WARNING)
    retriever.search("jam", mode="sparse")
    hits = retriever.search("jam", filter={"age": "old"})
    assert hits == index(OLD).search("jam") and not caplog.messages
    retriever.search("jam")
    retriever.context("jam")
    retriever.search("jam", filter={"age": "new"})
    assert [message.partition(" passages")[0] for message in caplog.messages] == [
        "3 of 23",
        "3 of 3",
    ]


def test_the_same_notice_comes_again_for_later_passages(caplog):
    retriever = index(OLD)
    for text in ("fig jam", "lime jam"):
        retriever.add(Document(text, "old0"), wait=False)
        retriever.search("jam")
        retriever.catch_up()
        retriever.search("jam")
    assert len(caplog.messages) == 2


def test_explain_tells_of_pending_passages_and_its_shares_add_up():
    retriever = index(OLD, NEW)
    for id, is_pending in [("pear", True), ("old1", False)]:
        why = retriever.explain("pear jam", id)
        assert (why.pending, why.is_pending) == (3, is_pending)
        assert sum(each.weight for each in why.lists[:2]) == pytest.approx(2)
        assert sum(each.share for each in why.lists) == pytest.approx(why.score)
        assert "3 passages" in str(why)
    assert retriever.explain("jam", "old1", filter={"age": "old"}).pending == 0


def test_a_dense_search_warns_each_time_and_refuses_to_search_nothing(caplog):
    retriever = index(OLD, NEW)
    for _ in range(2):
        assert len(retriever.search("jam", 99, mode="dense")) == 20
    assert ["leaves them out" in message for message in caplog.messages] == [True, True]
    with pytest.raises(InputError, match="catch_up"):
        retriever.search("jam", mode="dense", filter={"age": "new"})


@pytest.mark.parametrize("embedded", [[], OLD])
@pytest.mark.parametrize("stage", [{"min_similarity": 0.6}, {"diversity": 0.7}])
def test_stages_that_need_vectors_judge_pending_passages_too(embedded, stage):
    retriever, built = index(embedded, NEW), index(embedded + NEW)
    found = ids(retriever.search("pear", 3, mode="sparse", **stage))
    assert found == ids(built.search("pear", 3, mode="sparse", **stage))
    assert found != ids(built.search("pear", 3, mode="sparse")) and found


def test_only_keywords_can_be_evaluated():
    retriever, labels = index(OLD, NEW), (["tart"], ["tart"])
    for measure in (evaluate, tune):
        with pytest.raises(InputError, match=r"3 passages.*catch_up"):
            measure(retriever, *labels)
    assert evaluate(retriever, *labels, mode="sparse").runs["sparse"] == {"1": ["tart"]}
    assert "hybrid" in evaluate(retriever, ["w1"], ["old1"], filter={"age": "old"}).runs


def test_mcp_counts_what_is_pending_inside_its_filter():
    mcp = pytest.importorskip("hybrid_retriever.integrations.mcp")
    for filter, pending in [(None, 3), ({"age": "old"}, None)]:
        server = mcp.mcp_server(index(OLD, NEW), filter)
        for tool in ("search", "context"):
            answer = asyncio.run(server.call_tool(tool, {"query": "jam"}))
            assert answer.structured_content.get("pending") == pending
