"""Patterns for the pieces of a passage, from the largest to the smallest."""

import regex

from hybrid_retriever.text.analyzers import UNSPACED

Span = tuple[int, int]

# A line end closes a sentence, unless the next goes on in lower case. A row or a heading is one.
SENTENCE = regex.compile(
    r"(?<![^\n\f])(?:\||#{1,6} )[^\r\n\f]*"
    r"|\S.*?(?:[.!?؟।][\"'”’)\]]*(?=\s)|[。！？]|(?=[\n\r\f])(?!\r?\n[ \t]*+\p{Ll})|\Z)",
    regex.DOTALL,
)
# A last paragraph that only leads in to the next: a term, a signature, a directive, "For example:".
LEAD_IN = regex.compile(
    r"(?<=\S)\s*\n[ \t\r]*\n\s*(?P<lead>\.\. [\w:-]+::(?:.+\n){0,3}.*"
    r"|(?![|>+*-] |```).{1,200}(?<![.!?。;}][\"'”’)\]*_`]*))\Z"
)
LINE = regex.compile(r"\S[^\r\n]*")
WORD = regex.compile(rf"{UNSPACED}\p{{M}}*|[\S--{UNSPACED}]{{1,40}}", regex.VERSION1)


def lead_in(text: str, start: int, end: int) -> regex.Match | None:
    """`LEAD_IN` has four lines at most, so the search begins where the line before them ends."""
    before = text[start:end].rsplit("\n", 4)[0].rstrip()
    return LEAD_IN.search(text, start + max(0, len(before) - 1), end)
