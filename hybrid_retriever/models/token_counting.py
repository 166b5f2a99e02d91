"""Counts a model's tokens exactly, and tokenizes each distinct word only once.

Cutting a text into passages counts all of it some five times over. But a tokenizer first splits a
text into words, and joins nothing across them, so the count is the sum of the words' counts.
"""

import re
from collections.abc import Callable
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

Count = Callable[[str], int]

# Ways to cut a text. A piece takes the white space before it; to a tokenizer, \x1c-\x1f is none.
LINES = re.compile(r"\s*+[^\n]*[\S\x1c-\x1f]|\s+")
WORDS = re.compile(r"\s*+\S++(?:[^\S ]\s*+\S*+)*+|\s+")  # only at a space
MARKS = '`:.,()=*"~;{}%-'  # none that special tokens are made of
LETTERS = re.compile(
    rf"(?s:.+?)(?:(?<=[A-Za-z0-9])(?=[{MARKS}])|(?<=[{MARKS}])(?=[A-Za-z0-9])"
    r"|(?<=[a-z])(?=_)|(?<=_)(?=[a-z])|\Z)"
)

EDGES = ["a", "The", "7", ".", "/", "'s", "é", "\u0301", "中"]
GAPS = [" ", "   ", "\n", "\n\n", "\n   ", " \n", "\r\n", "\t ", "_", *MARKS]
MOST_CHARACTERS = 4_000_000  # in each cache


def token_counter(tokenizer: Any) -> Count:
    def whole(text: str) -> int:
        return len(tokenizer.encode(text, add_special_tokens=False))

    count: Count = whole
    for pieces in (LETTERS, WORDS, LINES):
        if _splits_like(tokenizer, pieces):
            count = _CountCache(pieces, count).total
    return count


def count_by_file(tokenizer_file: Path, text: str) -> int:
    return _counter_in(tokenizer_file)(text)


@cache
def _counter_in(tokenizer_file: Path) -> Count:
    return token_counter(Tokenizer.from_file(str(tokenizer_file)))


class _CountCache(dict[str, int]):
    """The count of each piece that was seen lately."""

    def __init__(self, pieces: re.Pattern[str], count: Count) -> None:
        self._pieces = pieces
        self._count = count
        self._characters = 0

    def total(self, text: str) -> int:
        return sum(map(self.__getitem__, self._pieces.findall(text)))

    def __missing__(self, piece: str) -> int:
        if self._characters > MOST_CHARACTERS:
            self.clear()
            self._characters = 0
        self._characters += len(piece)
        count = self[piece] = self._count(piece)
        return count


def _splits_like(tokenizer: Any, pieces: re.Pattern[str]) -> bool:
    """Whether the tokenizer splits wherever `pieces` does, and gives the same tokens for them."""
    tokens = tokenizer.get_added_tokens_decoder().values()
    added = [token.content + gap for token in tokens for gap in (" a", "\na")]
    probe = " ".join([*map("".join, product(EDGES, GAPS, EDGES)), *added])
    whole = tokenizer.encode(probe, add_special_tokens=False)
    apart = [tokenizer.encode(each, add_special_tokens=False) for each in pieces.findall(probe)]
    has_same_tokens = whole.ids == [id for each in apart for id in each.ids]
    words = sum(len(set(each.word_ids)) for each in apart)
    return has_same_tokens and words == len(set(whole.word_ids))
