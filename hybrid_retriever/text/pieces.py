"""Patterns for the pieces of a passage, from the largest to the smallest."""

import regex

from hybrid_retriever.text.analyzers import UNSPACED

Span = tuple[int, int]

# A line end closes a sentence, unless the next line goes on in lower case.
SENTENCE = regex.compile(
    r"\S.*?(?:[.!?؟।][\"'”’)\]]*(?=\s)|[。！？]|(?=[\n\r\f])(?!\r?\n[ \t]*+\p{Ll})|\Z)",
    regex.DOTALL,
)
LINE = regex.compile(r"\S[^\r\n]*")
WORD = regex.compile(rf"{UNSPACED}\p{{M}}*|[\S--{UNSPACED}]{{1,40}}", regex.VERSION1)
