"""Counting by remembered words gives the tokenizer's own count."""

import random

import pytest
from conftest import MINILM
from tokenizers import AddedToken, Tokenizer, models, trainers

from hybrid_retriever.runtime import counting, samples
from hybrid_retriever.runtime.counting import TokenCounter
from hybrid_retriever.settings import DEFAULT_MODEL

PIECES = [" ", " ", " ", "\n", "\t", "\xa0", "\u200b", "\u0301", "\0", "the", "b's", "23", ".", "_"]
PIECES += ["[MASK]", "[SEP]", "é", "中", "ﬁ", "😀", "new", "york", "x" * 50]


def assert_counts_agree(tokenizer):
    tokenizer.no_padding()
    tokenizer.no_truncation()
    counter, rng = TokenCounter(tokenizer), random.Random(0)
    texts = ["".join(rng.choices(PIECES, k=8)) for _ in range(2000)]
    for text in ["", "in new york now", *samples.CHECKS, *texts]:
        assert counter.count(text) == len(tokenizer.encode(text, add_special_tokens=False)), text
    return counter


@pytest.mark.parametrize("name", [MINILM, DEFAULT_MODEL])
def test_words_are_remembered_within_a_limit(name, monkeypatch):
    monkeypatch.setattr(counting, "MOST_WORDS", 100)
    counter = assert_counts_agree(Tokenizer.from_pretrained(name))
    counter.count("remember this")
    assert " this" in counter
    assert len(counter) <= 100


def test_a_tokenizer_whose_tokens_span_words():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.train_from_iterator(samples.CALIBRATION, trainers.BpeTrainer(show_progress=False))
    assert_counts_agree(tokenizer)


@pytest.mark.parametrize("token", ["new york", AddedToken("york", rstrip=True)])
def test_an_added_token_that_takes_a_space(token):
    tokenizer = Tokenizer.from_pretrained(DEFAULT_MODEL)
    tokenizer.add_tokens([token])
    assert_counts_agree(tokenizer)
