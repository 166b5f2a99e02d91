"""A segment's words as they are spelled, for finding those that resemble a query's word."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from hybrid_retriever.documents import Array
from hybrid_retriever.jit import unchecked_kernel
from hybrid_retriever.sparse.postings import Chunks, Postings, pack_lists
from hybrid_retriever.text.analyzers import LONGEST_WORD, Analyzer


class WordPattern(NamedTuple):
    """Words that `choose` may pick from: those with about the letters of `word`."""

    word: str
    choose: Callable[[str, list[str]], list[int]]  # gives positions in the list
    lengths: range
    missing: int = 0  # how many of its letters they may lack
    extra: int = LONGEST_WORD  # and how many others they may have


class Vocabulary(NamedTuple):
    """Words by length. Each lists its passages, so that a filter hides the words of the others."""

    words: Array  # in UTF-8, each followed by a space
    words_at: Array
    first_of_length: Array
    word_letters: Array
    word_counts: Array  # of their passages
    word_starts: Array
    word_rows: Array  # the gaps between them, packed

    @classmethod
    def build(cls, analyzer: Analyzer, chunks: Chunks) -> Self:
        found = list(map(analyzer.words, chunks.distinct))
        words = sorted(dict.fromkeys(word for each in found for word in each), key=len)
        number = {word: at for at, word in enumerate(words)}
        numbers = np.array([number[word] for each in found for word in each], np.int64)
        ends = np.cumsum([0, *map(len, found)])
        postings = Postings.build(chunks.expand(np.arange(len(words)), numbers, 0, ends))
        text = _utf8(words)
        words_at = np.flatnonzero(np.append(True, text == ord(" "))).astype(np.int32)
        first_of_length = np.searchsorted(list(map(len, words)), np.arange(LONGEST_WORD + 2))
        letters = _letter_masks(text, len(words))
        [starts], gaps = postings.starts, np.diff(postings.rows, prepend=np.uint32(0))
        gaps[starts[:-1]] = postings.rows[starts[:-1]]
        rows, offsets = pack_lists(gaps, starts, np.uint8)
        counts = np.diff(starts).astype(np.int32)
        return cls(text, words_at, first_of_length, letters, counts, offsets, rows)

    def matching(self, pattern: WordPattern) -> tuple[list[str], Array]:
        """The chosen words, and their numbers."""
        word, choose, lengths, missing, extra = pattern
        first, end = self.first_of_length.take([lengths.start, lengths.stop], mode="clip")
        [letters] = _letter_masks(_utf8([word]), 1)
        numbers = _similar(self.word_letters, first, end, letters, missing, extra)
        words = str(_gather(self.words, self.words_at, numbers).data, "utf-8").split()
        chosen = choose(word, words)
        return [words[at] for at in chosen], numbers[chosen]


def _utf8(words: list[str]) -> Array:
    return np.frombuffer("".join(word + " " for word in words).encode(), np.uint8)


@unchecked_kernel
def _letter_masks(text: Array, words: int) -> Array:
    """For each word, a bit for each letter (of 32 classes), and another if it is repeated."""
    letters = np.zeros(words, np.int64)
    word = 0
    for at in range(len(text)):
        if text[at] == ord(" "):
            word += 1
        elif text[at + 1] >> 6 != 0b10:  # the last byte of its character
            bit = 1 << np.int64(text[at] % 32)
            letters[word] |= bit | (letters[word] & bit) << 32
    return letters


@unchecked_kernel
def _similar(letters: Array, first: int, end: int, wanted: int, missing: int, extra: int) -> Array:
    numbers = np.empty(max(end - first, 0), np.int64)
    found = 0
    for number in range(first, end):
        held = letters[np.uint64(number)]
        numbers[found] = number
        found += (_popcount(wanted & ~held) <= missing) & (_popcount(held & ~wanted) <= extra)
    return numbers[:found]


@unchecked_kernel
def _popcount(value: int) -> int:
    count = 0
    while value:  # the compiler makes one instruction of this
        value &= value - 1
        count += 1
    return count


@unchecked_kernel
def _gather(text: Array, at: Array, numbers: Array) -> Array:
    gathered = np.empty((at[numbers + 1] - at[numbers]).sum(), np.uint8)
    filled = 0
    for number in numbers:
        for byte in text[at[number] : at[number + 1]]:
            gathered[filled] = byte
            filled += 1
    return gathered
