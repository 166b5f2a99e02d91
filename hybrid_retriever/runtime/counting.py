"""Counts a text's tokens. Chunking asks about each word several times, so words are remembered."""

import re
from typing import Any

from hybrid_retriever.runtime import samples

# Before a single space between visible characters, which no normaliser removes or joins.
WORD_START = re.compile(r"(?<=[\w!-~])(?= [\w!-~])")
LONGEST_WORD = 40  # characters; longer ones rarely come again
MOST_WORDS = 200_000


class TokenCounter(dict[str, int]):
    """Counts by word. A tokenizer that may join two words reads each text whole instead."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder().values()
        joins_words = any(each.rstrip or WORD_START.search(each.content) for each in added)
        self._adds_up = not joins_words and all(
            self._by_words(text) == self._whole(text) for text in samples.CALIBRATION
        )

    def count(self, text: str) -> int:
        return self._by_words(text) if self._adds_up else self._whole(text)

    def __missing__(self, word: str) -> int:
        count = self._whole(word)
        if len(word) <= LONGEST_WORD:
            if len(self) >= MOST_WORDS:
                self.clear()
            self[word] = count
        return count

    def _by_words(self, text: str) -> int:
        return sum(map(self.__getitem__, WORD_START.split(text)))

    def _whole(self, text: str) -> int:
        return len(self._tokenizer.encode(text, add_special_tokens=False))
