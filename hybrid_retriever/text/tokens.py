"""Token counts for when there is no tokenizer."""

import functools
import math
import re
from importlib.resources import files
from typing import Any, NamedTuple

# Tokenizers first cut a text into such pieces, and join nothing across them.
PIECE = re.compile(
    r" ?[A-Za-z]{1,64}|'[dmst]| ?\d{1,64}| ?[!-/:-@\[-`{-~]{1,64}"
    r"|\s{1,64}(?!\S)|[^\0-\x7f]{1,64}|.",
    re.ASCII | re.DOTALL,
)
COMMON_CYRILLIC = re.compile("[а-еи-о]")  # two bytes that every tokenizer joins
MARGIN = 1.03  # vocabularies differ even in common words


class Counts(NamedTuple):
    """The families of tokenizers agree on words, and each wastes tokens on something else."""

    spaces_apart: int  # GPT-2
    digits_apart: int  # most language models since
    marks_apart: int  # BERT


def estimate_tokens(text: str) -> int:
    """Three bytes a token: English prose averages over four, and a Chinese character is three."""
    return -(-(len(text) if text.isascii() else len(text.encode())) // 3)


def cautious_tokens(text: str) -> int:
    """What the most wasteful family of tokenizers is likely to count, and a little more."""
    totals = map(sum, zip(*map(_count_piece, PIECE.findall(text)), strict=True))
    return math.ceil(MARGIN * max(totals, default=0))


@functools.lru_cache(1 << 16)
def _count_piece(piece: str) -> Counts:
    if not piece.isascii():  # no tokenizer needs more than a token for a byte
        tokens = len(piece.encode(errors="replace")) - len(COMMON_CYRILLIC.findall(piece))
        return Counts(tokens, tokens, tokens)
    tokens, core = len(_small_tokenizer().encode(piece)), piece.strip()
    if not core:
        return Counts(tokens, min(tokens, 2), 0)
    if core.isdigit():
        return Counts(tokens, len(piece), tokens)
    return Counts(tokens, tokens, tokens if core.isalpha() else len(core))


@functools.cache
def _small_tokenizer() -> Any:
    """GPT-2's, with as few words as the smallest vocabularies have. Rare words cost it more."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    _, *lines = files(__package__).joinpath("merges.txt").read_text("utf-8").splitlines()
    merges = [tuple(line.split()) for line in lines]
    tokens = [*pre_tokenizers.ByteLevel.alphabet(), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return tokenizer
