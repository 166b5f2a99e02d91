"""Recognises tables of contents and indexes. They hold every subject's words, and no answer.

A packing list has the same shape, and may have the same heading. So the entries must lead to
something else in the document, unless they can be nothing but references.
"""

import re
from collections import Counter
from itertools import pairwise

from hybrid_retriever.documents import Passage
from hybrid_retriever.parallel import cached_property

FEWEST_ENTRIES = 4
LONGEST_ENTRY = 200
MOST = 0.8  # of the characters
STOPS = (".", ":", ";", "。")
INDEX = re.compile(
    r"\b(?:index|[íi]ndice|(?:sach|stichwort)\w+|указатель|索引)(?: [–-] .{1,9})?$", re.IGNORECASE
)
CONTENTS = re.compile(
    r"(?:table of )?contents|list of (?:figures|tables)|inhalt(?:sverzeichnis)?|sommaire"
    r"|table des matières|[íi]nd(?:ex|ice)|содержание|оглавление|目录|目次",
    re.IGNORECASE,
)
PAGE_NUMBERS = re.compile(r"(?:\. ?\.|…|[,|\t])[ .]*+(?:\d[\d, –-]*+|[ivx]++)[ |]*$")
LAST_NUMBER = re.compile(r"(?<!\d)(\d+)[ |]*$")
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
    # Parts of a long list may be too short or irregular to tell. They follow the other parts.
    parts, found_parts = (Counter(map(_section, each)) for each in (lists, found))
    found |= {each for each in lists if 3 * found_parts[_section(each)] > parts[_section(each)] > 3}
    return [each._replace(is_contents=True) if each in found else each for each in passages]


def _entries(text: str) -> list[str]:
    """The lines of a text that is mostly short lines and no sentences. Else none."""
    lines = [line.rstrip() for line in text.splitlines() if len(line) > 1 and line[0] != "#"]
    entries = [line for line in lines if len(line) < LONGEST_ENTRY and not line.endswith(STOPS)]
    return entries if sum(map(len, entries)) >= MOST * sum(map(len, lines)) else []


def _section(passage: Passage) -> tuple[str, ...]:
    """An index has a heading for each letter."""
    return tuple(name for name in passage.headings if len(name) > 1)


class _Document:
    def __init__(self, title: str, text: str, passages: list[Passage]) -> None:
        self._title = title
        self._text = text
        self._passages = passages
        self._pages = passages[-1].page or 0

    def is_contents(self, passage: Passage, entries: list[str]) -> bool:
        if len(entries) < FEWEST_ENTRIES:
            return False
        name = (self._title, *_section(passage))[-1]
        if INDEX.fullmatch(name) and _is_alphabetical(entries):
            return True
        left = total = sum(map(len, entries))
        for line in entries:  # most lists are code, and fail early
            left -= 0 if self._is_reference(line, name) else len(line)
            if left < MOST * total:
                return False
        return bool(self._pages and INDEX.search(name)) or _numbers_ascend(entries)

    def _is_reference(self, line: str, name: str) -> bool:
        if LOCAL_LINK.fullmatch(line) or (CONTENTS.fullmatch(name) and SECTION_NUMBER.match(line)):
            return True
        if not (pages := PAGE_NUMBERS.search(line)):
            return _words(line) in self._headings
        subject = _words(line[: pages.start()])
        if INDEX.search(name) and (page := LAST_NUMBER.search(line)):
            return int(page[1]) <= self._pages and self._vocabulary.issuperset(subject.split())
        return subject in self._lines

    @cached_property
    def _headings(self) -> set[str]:
        names = {name for passage in self._passages for name in passage.headings}
        return set(map(_words, names)) - {""}

    @cached_property
    def _lines(self) -> set[str]:
        """Those that are no entries. Any could be a heading, whether or not it is marked as one."""
        lines = (line for line in self._text.splitlines() if "|" not in line)
        plain = {_words(line) for line in lines if not PAGE_NUMBERS.search(line[-LONGEST_ENTRY:])}
        return (plain | self._headings) - {""}

    @cached_property
    def _vocabulary(self) -> set[str]:
        return set(" ".join(self._lines).split())


def _numbers_ascend(entries: list[str]) -> bool:
    """Page numbers do, and quantities do not."""
    numbers = [int(match[1]) for match in map(LAST_NUMBER.search, entries) if match]
    return sum(a > b for a, b in pairwise(numbers)) <= (1 - MOST) * len(entries)


def _is_alphabetical(entries: list[str]) -> bool:
    """An index's terms follow each other closely. Those that are indented start anew."""
    terms = [_words(line)[:2] for line in entries if not line.startswith((" ", "#", "|"))]
    close = sum(a[:1] == b[:1] != "" and a <= b for a, b in pairwise(terms))
    return close >= FEWEST_ENTRIES and 2 * close > len(terms)


def _words(line: str) -> str:
    return " ".join(WORDS.findall(line)).casefold()
