"""Finds every line that holds a text, or that matches a regular expression."""

import time
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, compress, groupby, pairwise
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np
import re2
import regex

from hybrid_retriever import limits
from hybrid_retriever.documents import Array, Document
from hybrid_retriever.errors import InputError
from hybrid_retriever.jit import unchecked_kernel
from hybrid_retriever.search.corpus import Corpus, View
from hybrid_retriever.search.excerpts import document_at, link_in
from hybrid_retriever.store.segment import Segment
from hybrid_retriever.store.snapshot import Part
from hybrid_retriever.timing import giving_way

LONGEST_PATTERN = 1_000
MOST_SECONDS = 10  # for a regular expression
LINE_ENDS = tuple(b"\n\r\f")
AS_NEWLINES = bytes.maketrans(b"\r\f", b"\n\n")
CASE_BIT = 32
# A segment's first grep indexes its text, in memory. Each block of it gets a bit for the hash of
# every gram of four bytes, so a literal is only looked for where all its grams are.
BLOCK, HASH_BITS = 1 << 13, 13
LONGEST_RUN = 32  # blocks that are read at once
STRIDE = 64  # places that are tested together, in a loop that the compiler vectorises
# RE2's own classes are ASCII, and here a text is one line.
CLASSES = {r"\w": r"_\pL\pM\pN", r"\d": r"\p{Nd}"}
ESCAPES = {r"\W": r"[^\pL\pM\pN_]", r"\D": r"\P{Nd}", r"\A": "^", r"\z": "$", r"\Z": "$"}
ESCAPES |= {name: f"[{members}]" for name, members in CLASSES.items()}
ESCAPE = regex.compile(r"\\Q.*?(?:\\E|$)|\\.")
CLASS_OR_ESCAPE = regex.compile(rf"{ESCAPE.pattern}|\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^]])*+\]")

# Takes text, the cuts between its documents, and a mask of those to read. Gives a row for each
# matching line: its document, and the offset of its first match.
Finder: TypeAlias = Callable[[Array, Array, Array], Array]


@dataclass(frozen=True, slots=True)
class MatchingLine:
    """`document.text[start:end] == text`. The first match is at `text[column]`."""

    id: str
    line: int
    page: int | None
    start: int
    end: int
    column: int
    text: str
    link: str


@dataclass(frozen=True)
class GrepResult:
    total: int
    matches: list[MatchingLine]

    def __str__(self) -> str:
        lines = [f"{each.link}: {each.text}" for each in self.matches]
        if len(lines) < self.total:
            lines.append(f"({len(lines):,} of {self.total:,} lines; raise the limit)")
        return "\n".join(lines) or "(no line matches)"


def grep(corpus: Corpus, pattern: str, is_regex: bool, ignore_case: bool, limit: int) -> GrepResult:
    pattern = limits.text("the pattern", pattern, LONGEST_PATTERN)
    if not pattern or b"\n" in pattern.encode().translate(AS_NEWLINES):
        raise InputError("the pattern must be one line, and not empty")
    limit = limits.whole_number("limit", limit, least=0)
    if is_regex or (ignore_case and not pattern.isascii()):
        literal, find = b"", partial(_find_regex, _compile(pattern, is_regex, ignore_case))
    else:
        literal = (pattern.lower() if ignore_case else pattern).encode()
        ignored = [CASE_BIT if ignore_case and chr(byte).isalpha() else 0 for byte in literal]
        find = partial(_find_literal, np.array([*literal], np.uint8), np.array(ignored, np.uint8))
    results = corpus.map_views(_grep_view, literal, find, limit)
    matches = sorted((each for found in results for each in found.matches), key=lambda m: m.id)
    return GrepResult(sum(found.total for found in results), matches[:limit])


def _compile(pattern: str, is_regex: bool, ignore_case: bool) -> Any:
    """RE2 never backtracks, so its time is linear in the text."""

    def with_unicode(token: regex.Match) -> str:
        if token[0] in (r"\b", r"\B") and not pattern.isascii():
            raise InputError(r"\b knows only ASCII words; write (^|\W) before one and (\W|$) after")
        if token[0].startswith("["):
            return str(ESCAPE.sub(lambda each: CLASSES.get(each[0], each[0]), token[0]))
        return ESCAPES.get(token[0], token[0])

    options = re2.Options()
    options.never_nl = options.never_capture = True
    options.case_sensitive, options.log_errors = not ignore_case, False
    source = CLASS_OR_ESCAPE.sub(with_unicode, pattern) if is_regex else re2.escape(pattern)
    try:
        return re2.compile(f"(?m){source}".encode(), options)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace").replace("(?m)", "")
        is_missing = cause.startswith(("invalid perl", "invalid escape", "invalid named"))
        advice = "; it has no lookaround or backreferences" if is_missing else ""
        raise InputError(f"RE2 cannot use the pattern ({cause}){advice}") from None


def _grep_view(view: View, literal: bytes, find: Finder, limit: int) -> GrepResult:
    total, deadline = 0, time.monotonic() + MOST_SECONDS
    first: list[tuple[bytes, int, Segment, int]] = []
    for part in view.parts:
        segment, starts = part.segment, part.segment.text_starts
        rows: list[tuple[int, int]] = []
        for start, end, low, high in giving_way(_ranges_with(literal, part)):
            if not literal and time.monotonic() > deadline:
                raise InputError(f"the pattern took over {MOST_SECONDS} s; simplify it, or filter")
            cuts = starts[low : high + 1] - start
            cuts[0], cuts[-1] = 0, end - start
            found = find(segment.text_between(start, end), cuts, part.live[low:high])
            total += len(found)
            rows += ((low + n, start + at) for n, at in found[: limit - len(rows)].tolist())
        first += ((segment.ids[n], at - starts.item(n), segment, n) for n, at in rows)
    matches: list[MatchingLine] = []
    for (segment, number), lines in groupby(sorted(first)[:limit], itemgetter(2, 3)):
        matches += _lines_at(document_at(segment, number), map(itemgetter(1), lines))
    return GrepResult(total, matches)


def _ranges_with(literal: bytes, part: Part) -> list[list[int]]:
    """Runs of blocks with a live document and all the grams: their bytes, then their documents."""
    if not (part.documents and part.segment.text_starts[-1]):
        return []
    grams, spans = part.segment.cached(_index_of)
    [wanted], _ = _gram_index(np.frombuffer(literal, np.uint8), part.segment.text_starts)
    used = np.flatnonzero(wanted)
    blocks = np.flatnonzero((grams[:, used] & wanted[used] == wanted[used]).all(axis=1))
    if not part.live.all():  # a span is (first byte, end byte, first document, end document)
        live_before = np.append(0, part.live.cumsum())
        blocks = blocks[live_before[spans[blocks, 3]] > live_before[spans[blocks, 2]]]
    runs = spans[blocks]
    opens = np.diff(blocks // LONGEST_RUN, prepend=-1) > 0
    opens[1:] |= np.diff(blocks) > 2  # a short gap costs less to read than another call
    runs[opens, 1::2] = runs[np.roll(opens, -1), 1::2]  # the ends of each run's last block
    return runs[opens].tolist()  # type: ignore[no-any-return]


def _index_of(segment: Segment) -> tuple[Array, Array]:
    starts = segment.text_starts
    grams, bounds = _gram_index(segment.text_between(0, starts[-1]), starts)
    low, high = starts.searchsorted(bounds[:-1], "right") - 1, starts.searchsorted(bounds[1:])
    return grams, np.column_stack([bounds[:-1], bounds[1:], low, high])


@unchecked_kernel
def _gram_index(text: Array, ends: Array) -> tuple[Array, Array]:
    """A row of bits for each block of whole lines, and their bounds. `ends` are documents'."""
    bounds = np.zeros(len(text) // BLOCK + 2, np.int64)
    grams = np.zeros((len(bounds) - 1, (1 << HASH_BITS) // 8), np.uint8)
    block, document, gram = 0, 0, np.uint32(0)
    for at, byte in enumerate(text):
        if at - bounds[block] >= BLOCK:
            while ends[document] < at:
                document += 1
            if ends[document] == at or text[at - 1] == ord("\n"):
                block += 1
                bounds[block] = at
        gram = np.uint32(gram << 8 | byte | CASE_BIT)
        if at >= 3:
            hashed = np.uint32(gram * 2654435761) >> (32 - HASH_BITS)
            grams[block, hashed >> 3] |= 1 << (hashed & 7)
    bounds[block + 1] = len(text)
    return grams[: block + 1], bounds[: block + 2]


@unchecked_kernel
def _find_literal(literal: Array, case: Array, text: Array, cuts: Array, live: Array) -> Array:
    """`case` has the bits to ignore in each byte. Unsigned indexes spare a test for negatives."""
    found, last = [], len(literal) - 1
    for document in np.flatnonzero(live):
        at, end = cuts[document], cuts[document + 1]
        while at + last < end:
            stop, may_match = min(at + STRIDE, end - last), True
            if at + last + STRIDE <= len(text):
                may_match = False
                for n in range(STRIDE):
                    head, tail = text[np.uint64(at + n)], text[np.uint64(at + n + last)]
                    is_first = np.uint8(head | case[0]) == literal[0]
                    may_match |= is_first & (np.uint8(tail | case[last]) == literal[last])
            while may_match and at < stop:
                same = 0
                while same <= last and text[np.uint64(at + same)] | case[same] == literal[same]:
                    same += 1
                if same > last:
                    found.append(document)
                    found.append(at)
                    while at < end and text[np.uint64(at)] not in LINE_ENDS:
                        at += 1
                at += 1
            at = max(at, stop)
    return np.array(found).reshape(-1, 2)


def _find_regex(compiled: Any, text: Array, cuts: Array, live: Array) -> Array:
    spans, view = list(compress(pairwise(cuts.tolist()), live)), text.data
    joined = b"\n".join(view[start:end] for start, end in spans) + b"\n"
    ends = list(accumulate(end - start + 1 for start, end in spans))
    flat, at, found = joined.translate(AS_NEWLINES), 0, []
    while at < len(flat) and (match := compiled.search(flat, at, len(flat) - 1)):
        offset = match.start()
        number, at = bisect_right(ends, offset), flat.find(b"\n", offset) + 1
        is_at_end = offset == ends[number] - 1
        # No empty line lies after a document's last line end, or inside a CRLF.
        if flat[offset - 1] != ord("\n") or not (is_at_end or joined[offset - 1 : at] == b"\r\n"):
            found.append((number, spans[number][1] + offset + 1 - ends[number]))
    pairs = np.array(found, np.int64).reshape(-1, 2)
    return np.column_stack([np.flatnonzero(live)[pairs[:, 0]], pairs[:, 1]])


def _lines_at(document: Document, offsets: Iterable[int]) -> Iterator[MatchingLine]:
    """The lines that hold these ascending offsets in bytes."""
    encoded = document.text.encode()
    flat = encoded.translate(AS_NEWLINES) + b"\n"
    line, start, at = 1, 0, 0
    page = 1 if b"\f" in encoded else None
    for offset in offsets:
        first = flat.rfind(b"\n", 0, offset) + 1
        skipped, at = encoded[at:first].decode(), first
        line, start = line + skipped.count("\n"), start + len(skipped)
        page = page and page + skipped.count("\f")
        text = encoded[first : flat.find(b"\n", offset)].decode()
        column = len(encoded[first:offset].decode(errors="ignore"))
        link = link_in(document, (line, line), page)
        yield MatchingLine(document.id, line, page, start, start + len(text), column, text, link)
