"""Finds the sentences that run from one page on to the next."""

import regex

from hybrid_retriever.text.pieces import Span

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


def sentence_over(text: str, page_end: int) -> Span | None:
    """The sentence that the form feed at `page_end` interrupts, if it does."""
    if not (closing := CLOSING.match(text, page_end)):
        return None
    opening = OPENING.search(text, max(0, page_end - LONGEST_HALF), page_end)
    if not opening or opening["words"].isdigit():
        return None
    return opening.start(), closing.end()
