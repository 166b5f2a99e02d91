"""A token count for when there is no tokenizer."""

import re

TOKEN = re.compile(rb" ?[A-Z]?[a-z]{1,4}|.", re.DOTALL)


def estimate_tokens(text: str) -> int:
    """Three bytes a token: English prose averages over four, and a Chinese character is three."""
    return -(-(len(text) if text.isascii() else len(text.encode())) // 3)


def cautious_tokens(text: str) -> int:
    """More than a language model's tokenizer is likely to count."""
    return len(TOKEN.findall(text.encode(errors="replace")))
