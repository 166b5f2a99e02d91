import math
import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hybrid_retriever import BM25Index, HybridRetriever, HybridRetrieverError
from hybrid_retriever.sparse import kernels


def naive_scores(texts, query, k1=1.2, b=0.75):
    documents = [Counter(text.split()) for text in texts]
    average = sum(counts.total() for counts in documents) / len(documents)
    scores = Counter()
    for term in query.split():
        holders = [row for row, counts in enumerate(documents) if term in counts]
        idf = math.log(1 + (len(texts) - len(holders) + 0.5) / (len(holders) + 0.5))
        for row in holders:
            tf, length = documents[row][term], documents[row].total()
            scores[row] += idf * tf * (k1 + 1) / (tf + k1 * (1 - b + b * length / average))
    return scores


def assert_matches(found, expected, k):
    """The same scores, the same rows, and ties in row order; near-ties may swap by rounding."""
    assert list(found.scores) == pytest.approx(sorted(expected.values())[::-1][:k], rel=1e-5)
    assert list(found.scores) == pytest.approx([expected[row] for row in found.ids], rel=1e-5)
    pairs = list(zip(-found.scores, found.ids, strict=True))
    assert pairs == sorted(set(pairs))


def index_of(texts, **options):
    index = BM25Index(analyzer="plain", **options)
    index.add(texts)
    return index


def padded(length, **counts):
    words = [word for word, count in counts.items() for _ in range(count)]
    return " ".join(words + ["filler"] * (length - len(words)))


def test_worked_example_of_a_thousand_documents():
    texts = [padded(n, puppet=p, ubuntu=u) for p, u, n in [(8, 3, 300), (20, 5, 1500), (3, 3, 500)]]
    texts += [padded(500, puppet=1)] * 47 + [padded(500, ubuntu=1)] * 197
    texts += [padded(100)] * 2 + [padded(500)] * 751
    found = index_of(texts).search("puppet ubuntu", 3)
    assert list(found.ids) == [0, 1, 2]
    assert list(found.scores) == pytest.approx([8.71, 7.92, 7.22], abs=0.005)


@pytest.mark.parametrize(("k1", "second"), [(1.2, 0.927), (0, 0.693), (5, 1.128)])
def test_worked_example_of_four_documents(k1, second):
    texts = [padded(10, x=1, y=1), padded(11, x=2), padded(9), padded(10, y=1)]
    found = index_of(texts, k1=k1).search("x y")
    scores = dict(zip(found.ids, found.scores, strict=True))
    assert (scores[0], scores[1]) == pytest.approx((1.386, second), abs=0.0005)
    assert 2 not in scores


words = st.lists(st.sampled_from("aaaabbbccdefg"), max_size=8).map(" ".join)


@given(
    st.lists(st.lists(words, min_size=1, max_size=30), min_size=1, max_size=3),
    words,
    st.integers(1, 20),
    st.sampled_from([0, 1.2, 5]),
    st.sampled_from([0, 0.75, 1]),
)
def test_equals_the_formula(batches, query, k, k1, b):
    index = BM25Index(k1, b, analyzer="plain")
    for batch in batches:
        index.add(batch)
    texts = [text for batch in batches for text in batch]
    found = index.search(query, k)
    assert_matches(found, naive_scores(texts, query, k1, b), k)
    for row in found.ids:  # of equal texts, the first ones are chosen
        assert {i for i in range(row) if texts[i] == texts[row]} <= set(found.ids)


def test_equals_the_formula_across_blocks_and_parts():
    rng = random.Random(1)
    vocabulary = [f"w{n}" for n in range(3000)]
    frequency = np.cumsum(1 / np.arange(1, 3001)).tolist()

    def sample(size):
        return " ".join(rng.choices(vocabulary, cum_weights=frequency, k=size))

    texts = [sample(rng.randint(1, 9)) for _ in range(2 * kernels.BLOCK_ROWS + 9000)]
    index = index_of(texts[:-5000])
    index.add(texts[-5000:])
    for size in (1, 2, 4, 6, 10, 25):
        query = sample(size)
        expected = naive_scores(texts, query)
        for k in (1, 10, 300):
            assert_matches(index.search(query, k), expected, k)


def test_a_flood_of_ties_goes_to_the_first_rows():
    index = index_of(["log line"] * (kernels.BLOCK_ROWS + 5000))
    index.add(["log line"] * 10)
    assert list(index.search("line", 5).ids) == [0, 1, 2, 3, 4]


def test_small_input():
    assert list(index_of(["oak desk", "wool rug", "tin cup"]).search("rug").ids) == [1]
    assert min(index_of(["pear jam", "plum jam"]).search("jam", 8).scores) > 0
    assert len(index_of(["jam"] * 1500).search("jam", 1200)) == 1200
    assert len(index_of("one string")) == 1
    for index in (BM25Index(), index_of(["", "?!"])):
        assert [len(found) for found in index.search_many(["", " ", "?!", "jam"])] == [0] * 4


@pytest.mark.parametrize("options", [{"k1": -1}, {"b": 2}, {"k1": math.nan}, {"analyzer": "x"}])
def test_bad_settings_are_named(options):
    with pytest.raises(HybridRetrieverError, match=next(iter(options))):
        BM25Index(**options)


def test_a_bad_text_adds_nothing():
    index = index_of(["first"])
    with pytest.raises(HybridRetrieverError, match="text 1"):
        index.add(["second", None])
    assert len(index) == 1


def keyword_scores(documents, query, **options):
    retriever = HybridRetriever(model=None, analyzer="plain")
    retriever.add(
        {"id": n, "title": title, "text": text} for n, (title, text) in enumerate(documents)
    )
    return {int(hit.id): hit.score for hit in retriever.search(query, 99, mode="sparse", **options)}


fields = st.lists(st.tuples(words, words), min_size=1, max_size=12)


@given(
    fields,
    words,
    st.sampled_from([0, 1, 2.5]),
    st.sampled_from([0, 0.4, 1]),
    st.sampled_from([0, 0.5, 1]),
)
def test_fields_equal_bm25f(documents, query, title_weight, title_b, idf):
    split = [(title.split(), text.split()) for title, text in documents]
    titles = [len(title) for title, _ in split if title]
    body_average = sum(len(text) for _, text in split) / len(split)
    expected = Counter()
    for term in query.split():
        df = sum(term in title + text for title, text in split)
        for n, (title, text) in enumerate(split):
            tf = 0
            if term in text:
                tf += text.count(term) / (0.25 + 0.75 * len(text) / body_average)
            if term in title:
                factor = 1 - title_b + title_b * len(title) / np.mean(titles)
                tf += title_weight * title.count(term) / factor
            rarity = math.log(1 + (len(split) - df + 0.5) / (df + 0.5)) ** idf
            expected[n] += rarity * tf * 2.2 / (tf + 1.2)
    options = {"title_weight": title_weight, "title_b": title_b, "idf": idf, "proximity": 0}
    assert keyword_scores(documents, query, **options) == pytest.approx(+expected, rel=1e-5)


@given(fields, st.lists(st.sampled_from("abcdz"), unique=True, min_size=2))
def test_proximity_equals_its_definition(documents, query):
    def meetings(field, first, second, gap):
        """Each occurrence meets the latest earlier occurrence of the other word."""
        total = 0
        for at, word in enumerate(field):
            other, wanted = (first, gap) if word == second else (second, -gap)
            earlier = [i for i in range(max(0, at - 5), at) if field[i] == other]
            if word in (first, second) and earlier:
                total += 1 / (1 + abs(at - earlier[-1] - wanted)) ** 2
        return total

    expected = keyword_scores(documents, " ".join(query), proximity=0, idf=0)
    for n in expected:
        for i, first in enumerate(query):
            for gap, second in enumerate(query[i + 1 : i + 4], 1):
                count = sum(meetings(field.split(), first, second, gap) for field in documents[n])
                expected[n] += 0.5 * count / (count + 1)
    found = keyword_scores(documents, " ".join(query), proximity=0.5, idf=0)
    assert found == pytest.approx(expected, rel=1e-5)


@given(fields, words.filter(bool))
def test_required_phrases_equal_a_substring_test(documents, phrase):
    expected = {n for n, pair in enumerate(documents) if any(phrase in field for field in pair)}
    assert keyword_scores(documents, phrase, phrases=phrase).keys() == expected


@pytest.mark.parametrize("k", [1, 10, 5000])
def test_a_batch_equals_one_search_after_another(k):
    dice, words = np.random.default_rng(0), ["the", "E1042", *(f"w{c}" for c in "abcdefghijklm")]
    texts = [" ".join(dice.choice(words, size)) for size in dice.integers(0, 9, 700)]
    index, queries = BM25Index(), [*texts[:150], "absent"]
    assert [len(found) for found in index.search_many(queries[:2], k)] == [0, 0]
    index.add(texts)
    for query, found in zip(queries, index.search_many(queries, k), strict=True):
        alone = index.search(query, k)
        assert (list(found.ids), list(found.scores)) == (list(alone.ids), list(alone.scores))
