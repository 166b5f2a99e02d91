import pytest

from hybrid_retriever import Document, HybridRetriever
from hybrid_retriever.cli import run
from hybrid_retriever.errors import InputError

PAGES = ["Descale the kettle. The kettle likes it.", "A kettle has\na fuse inside.", "No tools."]


@pytest.fixture
def retriever(tmp_path):
    with HybridRetriever(tmp_path, model=None) as opened:
        opened.add(Document("\f".join(PAGES), "manual", metadata={"shelf": 1}))
        yield opened


@pytest.mark.parametrize("passage", ["has a  fuse", (50, 60), "it. A kettle has a fuse"])
def test_it_explains_the_passage_and_not_the_documents_best(retriever, passage):
    assert retriever.explain("kettle", "manual").rank == 1
    why = retriever.explain("kettle", "manual", passage=passage)
    hit = retriever.search("kettle")[1]
    assert (why.rank, why.score, why.passage.text) == (2, hit.score, hit.text)
    assert why.summary.endswith("returned as hit 2")
    assert retriever.explain("kettle", "manual", 1, passage=passage).summary.endswith("beyond k=1")


def test_it_says_why_a_passage_is_absent(retriever):
    def summary(passage, **options):
        return retriever.explain("kettle", "manual", passage=passage, **options).summary

    assert "no term matched" in summary("No tools")
    assert "required phrase" in summary("No tools", phrases="fuse")
    assert summary("No tools", filter={"shelf": 2}) == summary("absent", filter={"shelf": 2})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"passage": "a toaster"}, "is not in 'manual'"),
        ({"passage": (5, 900)}, "is not in 'manual'"),
        ({"passage": 3}, "its text, or"),
        ({"passage": "fuse", "unit": "document"}, "no rank among documents"),
    ],
)
def test_a_bad_passage_is_refused(retriever, options, message):
    with pytest.raises(InputError, match=message):
        retriever.explain("kettle", "manual", **options)


def test_the_command_takes_a_passage(retriever, tmp_path, capsys):
    assert run(["explain", "kettle", "manual", "-i", str(tmp_path), "--passage", "a fuse"]) == 0
    assert "rank 2" in capsys.readouterr().out
