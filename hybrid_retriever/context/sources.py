"""A context, and how its sources are written into a prompt."""

from dataclasses import dataclass

import regex

from hybrid_retriever.documents import Hit
from hybrid_retriever.text.chunking import caption
from hybrid_retriever.text.display import printable

SEPARATOR = "\n\n"
LONGEST_NAME = 200
DERIVED_ID = regex.compile(r"[0-9a-f]{32}")  # tells a model nothing, at the price of a sentence

# A source begins with "[n]" at the start of a line. These match whatever could pass for that.
UNSEEN = r"[[\s\p{C}\p{M}\p{Default_Ignorable_Code_Point}\u2800]--[\n-\r\x1c-\x1e\x85\u2028\u2029]]"
NUMBER = rf"(?P<number>[\[［【](?:{UNSEEN}*+\p{{N}})++{UNSEEN}*+)(?=[\]］】])"
NUMBER_ANYWHERE = regex.compile(NUMBER, regex.VERSION1)
NUMBER_OPENING_LINE = regex.compile(
    rf"(?<![^\n-\r\x1c-\x1e\x85\u2028\u2029]){UNSEEN}*+\K{NUMBER}", regex.VERSION1
)
ESCAPED = r"\\\g<number>\\"  # as in Markdown: \[2\]


@dataclass(slots=True)
class Source(Hit):
    """One stretch of a document in a context: `document.text[start:end] == text`.

    `headings` and `page` are where it starts. `score` and `legs` are those of its best hit.
    """

    number: int = 0

    @property
    def label(self) -> str:
        """One line that names it for a reader: title or id, headings and pages."""
        title = self.title.strip() or ("" if DERIVED_ID.fullmatch(self.id) else self.id)
        name = printable(" ".join(caption(title, self.headings).split()))
        if len(name) > LONGEST_NAME:
            name = f"{name[: LONGEST_NAME // 2]}...{name[-LONGEST_NAME // 2 :]}"
        if self.page is None:
            return name
        last = self.page + self.text.rstrip().count("\f")
        pages = f"pages {self.page}-{last}" if last > self.page else f"page {self.page}"
        return f"{name}, {pages}" if name else pages


@dataclass(frozen=True)
class Context:
    """Text for a prompt, and its size. An answer's [2] is `sources[1]`."""

    text: str
    sources: list[Source]
    tokens: int

    def __str__(self) -> str:
        return self.text


def header(number: int, label: str = "") -> str:
    return f"[{number}] {NUMBER_ANYWHERE.sub(ESCAPED, label)}".rstrip() + "\n"


def quote(text: str) -> str:
    """`text`, with no line that reads as the start of a source."""
    return str(NUMBER_OPENING_LINE.sub(ESCAPED, text))
