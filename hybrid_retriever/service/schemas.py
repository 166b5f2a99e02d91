"""What requests may hold, and what answers do. A field that is left out has Python's default."""

import dataclasses
import functools
import operator
from types import UnionType
from typing import Annotated, Any, NotRequired, Required, get_args, get_origin, get_type_hints

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, create_model, with_config
from typing_extensions import TypedDict  # pydantic refuses that of Python 3.11

from hybrid_retriever.calls import Mode, Unit
from hybrid_retriever.context.sources import Context, Source
from hybrid_retriever.documents import AddResult, Document, Hit
from hybrid_retriever.integrations.mcp import MOST_TOKENS, CallFilter, QueryText
from hybrid_retriever.search.explain import Explanation

MOST_HITS = 100
MOST_LISTS = 8  # of phrases, phrasings or boosts


def _number_as_text(id: Any) -> Any:
    return str(id) if type(id) is int else id


IdText = Annotated[str, Field(min_length=1)]
Id = Annotated[IdText, BeforeValidator(_number_as_text, json_schema_input_type=IdText | int)]
HitCount = Annotated[int, Field(ge=1, le=MOST_HITS)]
Texts = Annotated[list[QueryText], Field(max_length=MOST_LISTS)]
Weight = Annotated[float, Field(ge=0, le=1e6)]
exact = with_config(ConfigDict(extra="forbid", strict=True))


@exact
class SearchBody(TypedDict, total=False):
    query: Required[QueryText]
    k: HitCount
    filter: CallFilter
    phrases: Texts
    mode: Mode
    unit: Unit
    typos: bool
    phrasings: Texts
    boost: Annotated[dict[str, Weight], Field(max_length=MOST_LISTS)]
    rerank: bool  # never a name: a request must not make the service load a model
    diversity: Annotated[float, Field(ge=0, le=1)]
    max_per_document: HitCount
    min_similarity: Annotated[float, Field(ge=-1, le=1)]
    min_rerank_score: Annotated[float, Field(ge=-1e6, le=1e6)]


@exact
class ContextBody(SearchBody, total=False):
    max_tokens: Annotated[int, Field(ge=1, le=MOST_TOKENS)]
    neighbours: Annotated[int, Field(ge=0, le=10)]
    parent: bool
    min_on_topic: Annotated[float, Field(ge=0, le=1)]


@exact
class ExplainBody(SearchBody):
    id: Id
    passage: NotRequired[QueryText]


@exact
class GetBody(TypedDict):
    id: Id


@exact
class NewDocument(TypedDict):
    text: str
    id: NotRequired[Id]
    title: NotRequired[str]
    metadata: NotRequired[dict[str, Any]]
    markup: NotRequired[bool]


@exact
class AddBody(TypedDict):
    documents: list[NewDocument]


@exact
class DeleteBody(TypedDict, total=False):
    """Either `ids` or `filter`."""

    ids: list[Id]
    filter: dict[str, Any]


class Reply(BaseModel, extra="forbid"):
    pass


class Refusal(Reply):
    error: str


class Health(Reply):
    status: str


class Deleted(Reply):
    deleted: int


class Lines(Reply):
    first: int
    last: int


class Remarks(Reply):
    unknown_keys: list[str] = Field(
        default_factory=list, description="Keys of the filter that no document has, if any."
    )
    pending: int = Field(
        default_factory=int, description="Passages that only keywords find as yet, if any."
    )


@functools.cache
def _shape_of(kind: Any) -> Any:
    """The type of what `plain` makes of a `kind`."""
    if dataclasses.is_dataclass(kind) or hasattr(kind, "_fields"):
        hints = get_type_hints(kind).items()
        fields = {name: _shape_of(hint) for name, hint in hints if hint is not dataclasses.KW_ONLY}
        if kind in (Hit, Source):
            fields |= {"lines": Lines | None, "link": str | None}
        if kind is Source:
            fields["label"] = str
        if kind is Document:
            fields["embedding"] = list[float] | None
        return create_model(kind.__name__, __base__=Reply, **fields)
    arguments = tuple(map(_shape_of, get_args(kind)))
    if get_origin(kind) is UnionType:
        return functools.reduce(operator.or_, arguments)
    return get_origin(kind)[arguments] if arguments else kind


SearchReply = create_model("SearchReply", __base__=Remarks, hits=_shape_of(list[Hit]))
ContextReply = create_model("ContextReply", __base__=(_shape_of(Context), Remarks))
ExplainReply = create_model("ExplainReply", __base__=(_shape_of(Explanation), Remarks))
GetReply = _shape_of(Document)
AddReply = _shape_of(AddResult)
