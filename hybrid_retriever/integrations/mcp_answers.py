"""What the MCP tools answer. The fields' descriptions are written for the model that reads them."""

from collections.abc import Iterable
from operator import not_
from typing import Any, TypeVar

from pydantic import BaseModel, Field
from pydantic_core import to_json

from hybrid_retriever.documents import Document, Hit
from hybrid_retriever.filters.key_counts import MetadataKey
from hybrid_retriever.metadata.keys import unpack

Part = TypeVar("Part", bound=BaseModel)

# In characters.
PASSAGE_SIZE = 4_000
METADATA_SIZE = 2_000
TITLE_SIZE = 500
VALUES_SIZE = 1_000


class Excerpt(BaseModel):
    id: str = Field(description="The document's id, for `get`.")
    title: str
    text: str
    start: int = Field(description="Where `text` starts in the document, in characters.")
    end: int
    metadata: dict[str, Any]
    omitted_metadata: int = Field(description="How many keys were too large to show.")


class Place(BaseModel):
    lines: tuple[int, int] | None = Field(None, exclude_if=not_, description="In a text file.")
    link: str | None = Field(None, exclude_if=not_, description="What opens this place. Cite it.")


class Found(Place, Excerpt):
    page: int | None
    table_header: str = Field("", exclude_if=not_, description="Of the table that `text` is in.")
    score: float = Field(description="Orders the hits, and measures nothing.")


class Answer(BaseModel):
    warning: str = Field(default="", exclude_if=not_)
    pending: int = Field(
        0,
        exclude_if=not_,
        description="How many passages are still being embedded, and are found by keywords only.",
    )


class Searched(Answer):
    fell_back: bool = Field(
        False, exclude_if=not_, description="The model is down, and only keywords were matched."
    )


class Hits(Searched):
    hits: list[Found]
    omitted_hits: int = Field(description="How many more did not fit in this answer.")
    corrections: dict[str, str] = Field(exclude_if=not_, default={}, description="Of the query.")


class Stretch(Excerpt):
    length: int = Field(description="The whole document's. If `end` is less, `get` from there.")


class Citation(Place):
    number: int
    id: str
    start: int
    end: int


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
    values: list[Any] = Field(exclude_if=not_, default=[], description="All, if they are few.")


class Contents(Answer):
    documents: int
    examples: list[str] = Field(description="The titles or ids of a few, from all over.")
    keys: list[FilterKey] = Field(description="What a `filter` can test, the commonest first.")
    omitted_keys: int


def as_many_as_fit(items: Iterable[Part], room: int) -> list[Part]:
    kept = []
    for item in items:
        room -= len(item.model_dump_json())
        if room < 0:
            break
        kept.append(item)
    return kept


def filter_key(found: MetadataKey) -> FilterKey:
    fits = len(to_json(found.values)) <= VALUES_SIZE
    values = found.values if fits else []
    return FilterKey(key=found.key, documents=found.documents, kinds=found.kinds, values=values)


def found_of(hit: Hit) -> Found:
    excerpt = excerpt_of(hit, hit.text[:PASSAGE_SIZE], hit.start)
    header = hit.table_header[:METADATA_SIZE]
    return Found(**excerpt, **place_of(hit), page=hit.page, table_header=header, score=hit.score)


def place_of(hit: Hit) -> dict[str, Any]:
    link = hit.link if len(hit.link or "") <= METADATA_SIZE else None
    return {"lines": hit.lines, "link": link}


def excerpt_of(source: Hit | Document, text: str, start: int) -> dict[str, Any]:
    metadata, _ = unpack(source.metadata)
    shown, room = {}, METADATA_SIZE
    for key, value in metadata.items():
        if (size := len(to_json({key: value}))) <= room:
            shown[key], room = value, room - size
    return {
        "id": source.id,
        "title": source.title[:TITLE_SIZE],
        "text": text,
        "start": start,
        "end": start + len(text),
        "metadata": shown,
        "omitted_metadata": len(metadata) - len(shown),
    }
