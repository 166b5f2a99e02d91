"""What MCP's tools answer, in few tokens. The fields' descriptions are for the calling model."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from operator import eq, not_
from typing import Any, TypeVar
from urllib.parse import unquote

from pydantic import BaseModel, Field
from pydantic_core import to_json

from hybrid_retriever.context.sources import snippet_of
from hybrid_retriever.documents import Hit
from hybrid_retriever.filters.key_counts import MetadataKey
from hybrid_retriever.search.excerpts import Section
from hybrid_retriever.search.grep import MatchingLine
from hybrid_retriever.text.outline import column_names

T = TypeVar("T")

LINE_SIZE, HEADER_SIZE, VALUES_SIZE, LINK_SIZE = 200, 500, 1_000, 2_000  # characters
BLANKS = re.compile(r"\s{2,}")  # indentation and padding only cost tokens


def _optional(default: Any, description: str | None = None) -> Any:
    """A field that is left out of an answer while it is empty."""
    return Field(default, exclude_if=not_, description=description)


class Answer(BaseModel):
    warning: str = _optional("")
    more: str = _optional("", "How much was left out, and how to get it.")
    pending: int = _optional(0, "Passages still being embedded, which only keywords find.")


class Found(BaseModel):
    link: str | None = _optional(None, "Cite it, or open it with `get`.")
    id: str = _optional("", "For `get`, where the link does not name the document.")
    start: int = _optional(0, "With `end`, for `get`, where the link does not name the passage.")
    end: int = _optional(0)
    headings: list[str] = _optional([])
    table_header: str = _optional("")
    snippet: str


class Searched(Answer):
    fell_back: bool = _optional(False, "The model is down, and only keywords were matched.")
    corrections: dict[str, str] = _optional({}, "The query's words, and those searched instead.")


class Hits(Searched):
    hits: list[Found]


class LinesFound(Answer):
    total: int
    matches: dict[str, list[str]] = Field(description="By id: each line's number and text.")


class IdList(Answer):
    ids: list[str]
    folders: dict[str, int] = _optional({}, "Prefixes to list next, with their documents' count.")


class Outline(Answer):
    sections: list[str] = Field(description="Each name, and the #place to put after the id.")


class Stretch(Answer):
    title: str = _optional("")
    metadata: dict[str, Any] = _optional({})
    omitted_metadata: int = _optional(0, "How many keys were too large to show.")
    text: str


class Citation(BaseModel):
    number: int
    id: str
    start: int
    end: int
    link: str | None = _optional(None, "What opens this place. Cite it.")


class Evidence(Searched):
    text: str
    tokens: int
    sources: list[Citation]
    on_topic: float | None = Field(
        None,
        exclude_if=lambda value: value is None,
        description="From 0 to 1. Below 0.5, the documents are probably on another subject. Above "
        "it, they may still lack the answer.",
    )


class FilterKey(BaseModel):
    key: str
    documents: int = Field(description="How many have it.")
    kinds: list[str] = Field(description="Of its values.")
    values: list[Any] = _optional([], "All, if they are few.")


class Contents(Answer):
    documents: int
    examples: list[str] = Field(description="The titles or ids of a few, from all over.")
    keys: list[FilterKey] = Field(description="What a `filter` can test, the commonest first.")
    omitted_keys: int


def found_of(hit: Hit) -> Found:
    """Each fact once: the id, the title and the offsets only where the link does not tell them."""
    link, snippet = link_of(hit), snippet_of(hit)
    is_named = unquote((link or "").partition("#")[0]) == hit.id
    is_placed = not hit.start or (link and (hit.lines or hit.page or hit.anchor))
    title = "" if hit.id.endswith(hit.title) or (is_named and hit.headings) else hit.title
    return Found(
        link=link,
        id="" if is_named else hit.id,
        start=0 if is_placed else hit.start,
        end=0 if is_placed else hit.end,
        headings=[name[:LINE_SIZE] for name in dict.fromkeys([title, *hit.headings[-2:]]) if name],
        table_header=column_names(snippet.table_header)[:HEADER_SIZE],
        snippet=BLANKS.sub(lambda blank: "\n" if "\n" in blank[0] else " ", snippet.text),
    )


def link_of(hit: Hit) -> str | None:
    return hit.link if len(hit.link or "") <= LINK_SIZE else None


def numbered_line(found: MatchingLine) -> str:
    """A long one is cut around its match."""
    text = found.text
    start = max(0, min(found.column - LINE_SIZE // 3, len(text) - LINE_SIZE))
    shown = (
        "…" * (start > 0)
        + text[start : start + LINE_SIZE].strip()
        + "…" * (start + LINE_SIZE < len(text))
    )
    return f"{found.line} (page {found.page}): {shown}" if found.page else f"{found.line}: {shown}"


def indented(sections: Iterable[Section]) -> Iterator[str]:
    above: Sequence[str] = ()
    for section in sections:
        depth, above = shared_length(above, section.headings[:-1]), section.headings
        yield f"{' ' * depth}{' > '.join(above[depth:])} #{section.link.rpartition('#')[2]}"


def shared_length(one: Sequence[str], other: Sequence[str]) -> int:
    return len(list(takewhile(bool, map(eq, one, other))))


def how_to_go_on(total: int, given: int) -> str:
    return f"{total - given:,} more: pass skip={given}" if total > given else ""


def filter_key(found: MetadataKey) -> FilterKey:
    values = found.values if len(to_json(found.values)) <= VALUES_SIZE else []
    return FilterKey(key=found.key, documents=found.documents, kinds=found.kinds, values=values)


def as_many_as_fit(items: Iterable[T], room: int) -> list[T]:
    kept = []
    for item in items:
        room -= len(to_json(item))
        if room < 0:
            break
        kept.append(item)
    return kept
