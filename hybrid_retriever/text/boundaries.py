"""Where a text may be cut: between sentences, lines or words, and around the end of a page."""

import regex

from hybrid_retriever.text.analyzers import UNSPACED

Span = tuple[int, int]

INSIDE_SENTENCE = r"[^.!?؟।。！？\n\r\f]*+"  # in one step, which is five times as fast as .*?
# A line end closes a sentence, unless the next goes on in lower case. A row or a heading is one.
SENTENCE = regex.compile(
    r"(?<![^\n\f])(?:\||#{1,6} )[^\r\n\f]*"
    rf"|\S{INSIDE_SENTENCE}(?:.{INSIDE_SENTENCE})*?"
    r"(?:[.!?؟।][\"'”’)\]]*(?=\s)|[。！？]|(?=[\n\r\f])(?!\r?\n[ \t]*+\p{Ll})|\Z)",
    regex.DOTALL,
)
# A last paragraph that only leads in to the next: a term, a signature, a directive, "For example:".
LEAD_IN = regex.compile(
    r"(?<=\S)\s*\n[ \t\r]*\n\s*(?P<lead>\.\. [\w:-]+::(?:.+\n){0,3}.*"
    r"|(?![|>+*-] |```).{1,200}(?<![.!?。;}][\"'”’)\]*_`]*))\Z"
)
LINE = regex.compile(r"\S[^\r\n]*")
WORD = regex.compile(rf"{UNSPACED}\p{{M}}*|[\S--{UNSPACED}]{{1,40}}", regex.VERSION1)

LONGEST_HALF = 500  # characters on either page; beyond that it is no sentence, but a list
STOP = r"(?:[.!?؟।][\"'”’)\]]*(?=\s|\Z)|[。！？])"
# Read backwards from the page's end, past its number, to a stop, a blank line or a heading.
OPENING = regex.compile(
    rf"(?<={STOP}\s*|\n\s*\n\s*|^#.*\n|\f\s*|\A\s*)"
    rf"(?P<words>[^\s#|](?:(?!{STOP}|\n\s*\n)[^\f|]){{0,{LONGEST_HALF}}}?)"
    r"(?<=[\p{L}\p{M}\d,;–-])(?:\s*\n[ -]*\d+[ -]*)?\s*\Z",
    regex.MULTILINE,
)
CLOSING = regex.compile(rf"\f\s*+(?![-*•] )[^\f|#]{{1,{LONGEST_HALF}}}?{STOP}")


def lead_in(text: str, start: int, end: int) -> regex.Match | None:
    """`LEAD_IN` has four lines at most, so the search begins where the line before them ends."""
    before = text[start:end].rsplit("\n", 4)[0].rstrip()
    return LEAD_IN.search(text, start + max(0, len(before) - 1), end)


def sentence_over(text: str, page_end: int) -> Span | None:
    """The sentence that the form feed at `page_end` interrupts, if it does."""
    if not (closing := CLOSING.match(text, page_end)):
        return None
    opening = OPENING.search(text, max(0, page_end - LONGEST_HALF), page_end)
    if not opening or opening["words"].isdigit():
        return None
    return opening.start(), closing.end()
