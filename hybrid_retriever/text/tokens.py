"""Token counts for when there is no tokenizer."""

import re

# No tokenizer needs more than one token for a byte. Only what all of them join is counted as
# one: a pair of letters with a vowel, most Cyrillic letters, and the start of an English word.
ANY_TOKEN = rb" ?(?:[aeiou][a-z]|[a-z][aeiouy]|[ncst][dght])| [A-Z]|\xd0[\xb0-\xb5\xb8-\xbe]|(?s:.)"
TOKEN = re.compile(ANY_TOKEN)
ENGLISH_TOKEN = re.compile(rb" [a-z]{1,6}| [A-Z][a-z]{1,4}|[a-z]{2,3}|" + ANY_TOKEN)
ENGLISH_WORDS = frozenset(
    {b"and", b"are", b"from", b"of", b"that", b"the", b"The", b"this", b"were", b"with", b"you"}
)
STRETCH = re.compile(rb"(?s:.)[^\n]{0,250}[^ \n]*")


def estimate_tokens(text: str) -> int:
    """Three bytes a token: English prose averages over four, and a Chinese character is three."""
    return -(-(len(text) if text.isascii() else len(text.encode())) // 3)


def cautious_tokens(text: str) -> int:
    """More than a language model's tokenizer is likely to count, whatever the script."""
    tokens = 0
    for stretch in STRETCH.findall(text.encode(errors="replace")):
        pattern = TOKEN if ENGLISH_WORDS.isdisjoint(stretch.split()) else ENGLISH_TOKEN
        tokens += len(pattern.findall(stretch))
    return tokens
