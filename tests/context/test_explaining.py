"""`explain` says why a passage is, or is not, in a context of a given size."""

import re

import pytest

from hybrid_retriever import HybridRetriever
from hybrid_retriever.errors import InputError


@pytest.fixture(scope="module")
def notes():
    retriever = HybridRetriever(model=None)
    texts = {
        f"n{n:02}": f"Rain fell on day {n}. " + f"Site{n} stayed dry. " * n for n in range(1, 31)
    }
    texts |= {"n01 copy": texts["n01"], "other": "Snow."}
    retriever.add({"id": id, "text": text} for id, text in texts.items())
    return retriever


@pytest.mark.parametrize("options", [{}, {"k": 3}, {"count_tokens": len}, {"unit": "document"}])
@pytest.mark.parametrize("budget", [20, 300, 3000])
def test_it_agrees_with_the_context(notes, budget, options):
    numbers = {each.id: each.number for each in notes.context("rain", budget, **options).sources}
    for id in ("n01", "n02", "n05", "n12", "n25", "other"):
        assert notes.explain("rain", id, max_tokens=budget, **options).source == numbers.get(id)


def test_it_gives_the_reason(notes):
    def summary(id, budget=150):
        return notes.explain("rain", id, max_tokens=budget).summary

    assert summary("n02").endswith("hit 3; source 2 of a context of 150 tokens")
    assert "as it repeats a better hit" in summary("n01 copy")
    assert "packed from the first 10 hits" in summary("n25")
    assert "cut to 0-" in summary("n01", 12)
    needed = int(re.search(r"lack of room; it needs about (\d+)", summary("n09"))[1])
    assert summary("n09", needed).endswith(f"source 9 of a context of {needed} tokens")
    assert "context" not in notes.explain("rain", "n02").summary


def test_bad_budgets_are_refused(notes):
    with pytest.raises(InputError, match="need max_tokens"):
        notes.explain("rain", "n01", parent=True)
    with pytest.raises(InputError, match="max_tokens must be"):
        notes.explain("rain", "n01", max_tokens=-1)
