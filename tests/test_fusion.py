import itertools

import pytest

from hybrid_retriever import HybridRetrieverError, reciprocal_rank_fusion


def test_a_score_is_the_sum_of_weighted_reciprocal_ranks():
    assert reciprocal_rank_fusion([["a"], ["b"]], weights=[3, 1]) == [("a", 3 / 61), ("b", 1 / 61)]
    assert reciprocal_rank_fusion([[1, 2], [2, 3]], k=0) == [(2, 1.5), (1, 1), (3, 0.5)]


def test_a_repeated_id_counts_once():
    assert reciprocal_rank_fusion([[*"yxxxz"]]) == [("y", 1 / 61), ("x", 1 / 62), ("z", 1 / 63)]


def test_ties_keep_first_appearance_whatever_the_order_of_addition():
    for k, ids in itertools.product(range(30), [("c", 1, None)]):
        fused = reciprocal_rank_fusion([ids[n:] + ids[:n] for n in range(3)], k)
        assert tuple(id for id, _ in fused) == ids


def test_nothing_fuses_to_nothing():
    assert reciprocal_rank_fusion([]) == reciprocal_rank_fusion([[], []]) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([["a"]], 60, [1, 2]), "2 weights for 1"),
        (([["a"]], 60, [-1]), "weight"),
        (([["a"]], -1), "k must"),
        ((["ab", "cd"],), "lists of ids"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(HybridRetrieverError, match=message):
        reciprocal_rank_fusion(*arguments)
