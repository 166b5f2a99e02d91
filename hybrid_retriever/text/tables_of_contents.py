"""Recognises tables of contents and indexes. They hold every subject's words, and no answer.

Their shape is not enough, as a price list has it too. The entries must lead somewhere, or stand
under a heading that says what they are.
"""

import re
from collections import Counter
from functools import cached_property
from itertools import pairwise

from hybrid_retriever.documents import Passage

FEWEST_ENTRIES = 4
LONGEST_ENTRY = 200
MOST = 0.8  # of the characters
STOPS = (".", ":", ";", "。")
INDEX = re.compile(
    r"\b(?:index|[íi]ndice|(?:sach|stichwort)\w+|указатель|索引)(?: [–-] .{1,9})?$", re.IGNORECASE
)
CONTENTS = re.compile(
    r"\b(?:contents|list of \w+|inhalt\w*|sommaire|matières|содержание|оглавление|目录|目次)$",
    re.IGNORECASE,
)
PAGE_NUMBERS = re.compile(r"(?:\. ?\.|…|[,|\t])[ .]*+(?:\d[\d, –-]*+|[ivx]++)[ |]*$")
SECTION_NUMBER = re.compile(r"[-*+ ]*\w+\.\d[\d.]* ")
LOCAL_LINK = re.compile(r"[-*+\d. ]*\[.*\]\((?!\w+:)[^()\s]*\)")
WORDS = re.compile(r"[^\W\d_]+")


def with_contents(title: str, text: str, passages: list[Passage]) -> list[Passage]:
    """`passages`, with `is_contents` set."""
    lists = {
        each: entries for each in passages if (entries := _entries(text[each.start : each.end]))
    }
    document = _Document(title, text, passages)
    found = {each for each, entries in lists.items() if document.is_contents(each, entries)}
    # Parts of a long list may be too short or irregular to tell. The other parts vouch for them.
    parts, found_parts = (Counter(map(_section, each)) for each in (lists, found))
    found |= {each for each in lists if 3 * found_parts[_section(each)] > parts[_section(each)] > 3}
    return [each._replace(is_contents=True) if each in found else each for each in passages]


def _entries(text: str) -> list[str]:
    """The lines of a text that is mostly short lines and no sentences. Else none."""
    lines = [line.rstrip() for line in text.splitlines() if len(line) > 1 and line[0] != "#"]
    entries = [line for line in lines if len(line) < LONGEST_ENTRY and not line.endswith(STOPS)]
    return entries if _are_most(entries, lines) else []


def _are_most(some: list[str], lines: list[str]) -> bool:
    return sum(map(len, some)) >= MOST * sum(map(len, lines))


def _section(passage: Passage) -> tuple[str, ...]:
    """An index has a heading for each letter."""
    return tuple(name for name in passage.headings if len(name) > 1)


class _Document:
    def __init__(self, title: str, text: str, passages: list[Passage]) -> None:
        self._title = title
        self._text = text
        self._passages = passages

    def is_contents(self, passage: Passage, entries: list[str]) -> bool:
        if len(entries) < FEWEST_ENTRIES:
            return False
        name = (self._title, *_section(passage))[-1]
        if INDEX.search(name) and _is_alphabetical(entries):
            return True
        is_named = bool(INDEX.search(name) or CONTENTS.search(name))
        left = total = sum(map(len, entries))
        for line in entries:  # most lists are code, and fail early
            left -= 0 if self._points(line, is_named) else len(line)
            if left < MOST * total:
                return False
        return True

    def _points(self, line: str, is_named: bool) -> bool:
        if LOCAL_LINK.fullmatch(line) or (is_named and SECTION_NUMBER.match(line)):
            return True
        if pages := PAGE_NUMBERS.search(line):
            return (is_named and "|" not in line) or _words(line[: pages.start()]) in self._lines
        return _words(line) in self._headings

    @cached_property
    def _headings(self) -> set[str]:
        names = {name for passage in self._passages for name in passage.headings}
        return set(map(_words, names)) - {""}

    @cached_property
    def _lines(self) -> set[str]:
        """Those that could be a heading, whether or not they are marked as one."""
        lines = [line for line in self._text.splitlines() if len(line) < LONGEST_ENTRY]
        plain = {
            _words(line) for line in lines if not PAGE_NUMBERS.search(line) and "|" not in line
        }
        return (plain | self._headings) - {""}


def _is_alphabetical(entries: list[str]) -> bool:
    """An index's terms follow each other closely. Those that are indented start anew."""
    terms = [_words(line)[:2] for line in entries if not line.startswith((" ", "#", "|"))]
    close = sum(a[:1] == b[:1] != "" and a <= b for a, b in pairwise(terms))
    return close >= FEWEST_ENTRIES and 2 * close > len(terms)


def _words(line: str) -> str:
    return " ".join(WORDS.findall(line)).casefold()
