"""What requests may hold, and what answers do. A field left out, or null, has its default."""

import functools
import json
import operator
from collections.abc import Iterator, Mapping, Sequence
from types import UnionType
from typing import Annotated, Any, NotRequired, get_args, get_origin, get_type_hints

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    create_model,
    with_config,
)
from starlette.exceptions import HTTPException
from typing_extensions import TypedDict  # pydantic refuses that of Python 3.11

from hybrid_retriever.calls import READING_CALLS, REQUIRED, Option, first_type, parameters_of
from hybrid_retriever.errors import InputError
from hybrid_retriever.integrations.serving import CallFilter, QueryText, Text, bounds
from hybrid_retriever.plain import field_types, is_record
from hybrid_retriever.reader import Reader

MOST_ITEMS = 8  # of a list or a mapping, unless its option has a limit of its own
NOT_SERVED = ("rankings",)
MOST_MISTAKES = 2_000  # in a body; listing more would hold the GIL for too long


def _number_as_text(id: Any) -> Any:
    return str(id) if type(id) is int else id


def _whole(number: Any) -> Any:
    return int(number) if type(number) is float and number.is_integer() else number  # as in JSON


def _text_as_list(items: Any) -> Any:
    return [items] if isinstance(items, str) else items


IdText = Annotated[str, Field(min_length=1)]
Id = Annotated[IdText, BeforeValidator(_number_as_text, json_schema_input_type=IdText | int)]
exact = with_config(ConfigDict(extra="forbid", strict=True))


@exact
class NewDocument(TypedDict):
    text: str
    id: NotRequired[Id]
    title: NotRequired[str]
    metadata: NotRequired[dict[str, Any]]
    markup: NotRequired[bool]
    embedding: NotRequired[list[float] | None]
    origin: NotRequired[dict[str, Any] | None]


@exact
class AddBody(TypedDict):
    documents: Annotated[list[NewDocument], Field(fail_fast=True)]


@exact
class DeleteBody(TypedDict, total=False):
    """Either `ids` or `filter`."""

    ids: Annotated[list[Id], Field(fail_fast=True)]
    filter: dict[str, Any]


class Reply(BaseModel, extra="forbid"):
    pass


class Refusal(Reply):
    error: str


class Health(Reply):
    status: str


class Added(Reply):
    added: int
    updated: int
    unchanged: int
    refused: dict[str, str] = Field(
        default_factory=dict, description="By id, why the hosted model refused a passage, if any."
    )


class Deleted(Reply):
    deleted: int


class Remarks(Reply):
    unknown_keys: list[str] = Field(
        default_factory=list, description="Keys of the filter that no document has, if any."
    )
    pending: int = Field(
        default_factory=int, description="Passages that only keywords find as yet, if any."
    )


def parsed(body: bytes, adapter: TypeAdapter[Any]) -> Any:
    try:
        # A hook in Python lets other threads run between the objects of a long body.
        return adapter.validate_python(json.loads(body, object_hook=lambda fields: fields))
    except ValidationError as error:
        if error.error_count() > MOST_MISTAKES:
            raise InputError(f"{error.error_count():,} fields are unknown or wrong") from None
        raise InputError("; ".join(map(_mistake, error.errors()[:10]))) from None
    except (ValueError, RecursionError) as error:
        status = 422 if isinstance(error, json.JSONDecodeError) else 400
        raise HTTPException(status, f"the body is not valid JSON: {error}") from None


def _mistake(error: Mapping[str, Any]) -> str:
    field = ".".join(map(str, error["loc"])) or "the body"
    return f"{field}: {'unknown field' if error['type'] == 'extra_forbidden' else error['msg']}"


def body_of(call: str) -> Any:
    """The body of a reading call, from the signature of its method."""
    fields = {}
    named: dict[str, Any] = {"query": QueryText, "id": Id, "filter": CallFilter}
    for name, kind, option, default in parameters_of(getattr(Reader, call)):
        if name not in NOT_SERVED:
            kind = named.get(name) or _limited(kind, option)
            fields[name] = kind if default is REQUIRED else NotRequired[kind | None]
    return exact(TypedDict(f"{call.title()}Body", fields))  # type: ignore[operator]


def reply_of(call: str) -> Any:
    """The answer to a reading call. One that takes a filter also has remarks on that."""
    kind = first_type(get_type_hints(getattr(Reader, call))["return"])
    name, has_remarks = f"{call.title()}Reply", "filter" in body_of(call).__annotations__
    if not is_record(kind):
        fields = {READING_CALLS[call].key or call: shape_of(kind)}
        return create_model(name, __base__=Remarks if has_remarks else Reply, **fields)
    return create_model(name, __base__=(shape_of(kind), Remarks)) if has_remarks else shape_of(kind)


@functools.cache
def shape_of(kind: Any) -> Any:
    """The type of what `plain` makes of a `kind`."""
    if is_record(kind):
        fields = {name: shape_of(hint) for name, hint in field_types(kind).items()}
        return create_model(kind.__name__, __base__=Reply, **fields)
    origin, arguments = get_origin(kind), tuple(map(shape_of, get_args(kind)))
    if origin is UnionType:
        return functools.reduce(operator.or_, arguments)
    return (list if origin is Iterator else origin)[arguments] if arguments else kind


def _limited(kind: Any, option: Option) -> Any:
    """The type as JSON has it, with limits on its size."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Sequence, Mapping):
        item = _limited(arguments[-1], option)
        size = Field(max_length=option.most_served or MOST_ITEMS)
        if origin is Mapping:
            return Annotated[dict[str, item], size]  # type: ignore[valid-type]
        items: Any = Annotated[list[item], size]  # type: ignore[valid-type]
        return Annotated[items, BeforeValidator(_text_as_list, json_schema_input_type=items | Text)]
    if origin is UnionType:  # of a list's items
        return functools.reduce(operator.or_, (_limited(each, option) for each in arguments))
    if kind is int:
        return Annotated[int, bounds(option), BeforeValidator(_whole)]
    if kind is float:
        return Annotated[kind, bounds(option)]
    return Text if kind is str else kind
