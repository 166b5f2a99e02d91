"""Counting by pieces, against the tokenizer on the whole text."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, trainers
from tokenizers import pre_tokenizers as split

from hybrid_retriever.models import token_counting as counting

PARTS = [*"aest_;.(=`-'/9 \n\t\r\f\x1c\x85\xa0\u0301中", "  ", "the", "self", "[MASK]"]
JOINS_LINE_ENDS = Regex(r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s+(?!\S)|\s+")
SPLITTERS = {
    "gpt-2": split.ByteLevel(add_prefix_space=False),
    "roberta": split.ByteLevel(add_prefix_space=True),
    "gpt-4": split.Split(JOINS_LINE_ENDS, "isolated"),
    "bert": split.BertPreTokenizer(),
    "sentencepiece": split.Metaspace(),
    "none": split.Metaspace(split=False),
}


def trained(kind):
    tokenizer = Tokenizer(models.BPE(unk_token="?"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.NFC(), SPLITTERS[kind]
    trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=["?"], show_progress=False)
    tokenizer.train_from_iterator([Path(counting.__file__).read_text("utf-8")], trainer)
    tokenizer.add_tokens([AddedToken("[MASK]", lstrip=True)])
    return tokenizer


@pytest.mark.parametrize("kind", SPLITTERS)
def test_counts_are_the_tokenizers_own(kind, monkeypatch):
    monkeypatch.setattr(counting, "MOST_CHARACTERS", 500)
    tokenizer = trained(kind)
    count = counting.token_counter(tokenizer)

    @given(st.lists(st.sampled_from(PARTS), min_size=20, max_size=60).map("".join))
    def agrees(text):
        assert count(text) == len(tokenizer.encode(text, add_special_tokens=False))

    agrees()


@pytest.mark.parametrize("token", ["the self", "self.a", AddedToken("the", rstrip=True)])
def test_added_tokens_may_span_a_cut(token):
    tokenizer, text = trained("gpt-2"), "a the self.a, the\n  self.a"
    tokenizer.add_tokens([token])
    assert counting.token_counter(tokenizer)(text) == len(tokenizer.encode(text))


@pytest.mark.parametrize("kind", ["gpt-2", "gpt-4", "bert"])
def test_a_word_is_tokenized_once(kind):
    tokenizer, texts = trained(kind), []

    class Watched:
        get_added_tokens_decoder = tokenizer.get_added_tokens_decoder

        def encode(self, text, **options):
            texts.append(text)
            return tokenizer.encode(text, **options)

    count = counting.token_counter(Watched())
    texts.clear()
    count("one two three two")
    count("one three two")
    assert texts == ["one", " two", " three"]
