"""Splits documents into passages that fit the model's window, with their title and headings."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from semantic_text_splitter import MarkdownSplitter, TextSplitter

from hybrid_retriever.documents import Document, Passage
from hybrid_retriever.text.outline import sections

# A text of a page or two is about one thing, and ranks best in as few pieces as possible. A longer
# one is about many, and small passages let a context hold more of the right ones.
SHORT_DOCUMENT_TOKENS = 1024
SMALL_PASSAGE_TOKENS = 200
MOST_CHARACTERS_PER_TOKEN = 12  # a tokenizer may read a megabyte without spaces as one unknown
BLOCK_CHARACTERS = 50_000  # the splitter is fed this much at a time, which keeps it linear


def caption(title: str, headings: tuple[str, ...]) -> str:
    """What a passage is indexed with, beside its own text."""
    return " > ".join(dict.fromkeys(filter(None, (title, *headings)))) if headings else title


@dataclass(frozen=True)
class Chunker:
    count_tokens: Callable[[str], int]
    window: int
    size: int | None = None  # None: by the document's length
    overlap: int = 0

    def split(self, document: Document) -> list[Passage]:
        """At least one passage; together they cover all but white space."""
        text = document.text
        whole = [Passage(0, len(text))]
        if document.embedding is not None:
            return whole
        tokens = self._measure(text, max(self.window, SHORT_DOCUMENT_TOKENS))
        small = tokens > SHORT_DOCUMENT_TOKENS
        size = min(self.window, self.size or (SMALL_PASSAGE_TOKENS if small else self.window))
        if tokens <= self._room(document.title, size) and "\f" not in text:
            return whole
        return [
            section._replace(start=start, end=end)
            for section in sections(text, document.markup)
            for start, end in self._spans(document, section, size)
        ] or [Passage(0, 0)]

    def encoder_input(self, document: Document, passage: Passage) -> str:
        lead = self._shorten(caption(document.title, passage.headings))
        return f"{lead}\n{document.text[passage.start : passage.end].strip()}".strip()

    def _shorten(self, lead: str) -> str:
        """A caption gets at most half of the window. The keyword leg still reads all of it."""
        while len(lead) > self.window // 8 and self.count_tokens(lead) > self.window // 2:
            lead = lead[: len(lead) * 3 // 4]
        return lead

    def _room(self, lead: str, size: int) -> int:
        taken = self.count_tokens(self._shorten(lead) + "\n") + 1 if lead else 0
        return max(1, min(size, self.window - taken))

    def _measure(self, text: str, limit: int) -> int:
        """The size in tokens, exact up to `limit`."""
        at_least = len(text) // MOST_CHARACTERS_PER_TOKEN
        return at_least if at_least > limit else max(at_least, self.count_tokens(text.strip()))

    def _spans(self, document: Document, section: Passage, size: int) -> Iterator[tuple[int, int]]:
        room = self._room(caption(document.title, section.headings), size)
        kind = MarkdownSplitter if document.markup else TextSplitter
        start = section.start
        while start < section.end:
            end = min(start + BLOCK_CHARACTERS, section.end)
            block = document.text[start:end]
            # Aim at equal pieces, so that a text just over the limit leaves no stub.
            tokens = self._measure(block, 4 * room)
            target = tokens // -(-tokens // room) if 0 < tokens <= 4 * room else room
            splitter = kind.from_callback(
                lambda piece: self._measure(piece, room),
                capacity=(target, room),
                overlap=min(self.overlap, target // 2),
            )
            pieces = splitter.chunk_indices(block)
            if end < section.end and len(pieces) > 1 and pieces[-1][0] > len(block) // 2:
                end = start + pieces.pop()[0]  # the block's edge cut it: it opens the next block
            yield from ((start + at, start + at + len(piece)) for at, piece in pieces)
            start = end
