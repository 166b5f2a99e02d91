"""Turns declared options into Typer's flags, and what was typed into Python's values."""

import inspect
import json
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypedDict, get_args, get_origin, is_typeddict

import typer

from hybrid_retriever.calls import REQUIRED, Option, Parameter, parameters_of
from hybrid_retriever.errors import InputError

if TYPE_CHECKING:
    from hybrid_retriever.retriever import HybridRetriever

INDEX = Option("The index's folder.", "DIR", "--index -i")
Index = Annotated[Path, INDEX]
OptionalIndex = Annotated[Path | None, INDEX]
Json = Annotated[bool, Option("Print JSON, for scripts.")]

KEYWORD = inspect.Parameter.KEYWORD_ONLY
METAVARS = {int: "N", str: "TEXT", list[str]: "TEXT"}
COMPARISON = re.compile(r"([^=!<>]+?)\s*(==?|!=|<=?|>=?)\s*(.*)", re.DOTALL)
OPERATORS = {
    "=": "$in",
    "==": "$in",
    "!=": "$nin",
    "<": "$lt",
    "<=": "$lte",
    ">": "$gt",
    ">=": "$gte",
}
CHOSEN = "By default, a new index chooses one."
MODEL_HELP = (
    "The embedding model: fast, english, multilingual, a sentence-transformers name or folder, "
    f"openai:NAME, or 'none' for keywords only. {CHOSEN}"
)
LANGUAGE_HELP = f"The language for stemming and stop words, such as german, or 'none'. {CHOSEN}"


class ModelFlags(TypedDict, total=False):
    model: Annotated[str, Option(MODEL_HELP, "NAME")]
    language: Annotated[str, Option(LANGUAGE_HELP, "NAME")]


class RecipeFlags(ModelFlags, total=False):
    query_prompt: Annotated[str, Option("Replace the model's prompt for queries.")]
    document_prompt: Annotated[str, Option("Replace the model's prompt for passages.")]
    request_fields: Annotated[
        Mapping[str, Any],
        Option(
            "Send this to a hosted model, as in dimensions=256.", "KEY=VALUE", "--request-field"
        ),
    ]
    query_fields: Annotated[
        Mapping[str, Any],
        Option(
            "Send this with queries only, as in input_type=query.", "KEY=VALUE", "--query-field"
        ),
    ]
    passage_tokens: Annotated[int, Option("The most tokens in a passage.")]
    overlap: Annotated[int, Option("The most tokens that consecutive passages share.")]


def typer_command(command: Callable[..., Any]) -> Callable[..., Any]:
    """`command`, with the signature that Typer reads.

    A parameter with an `Option` becomes a flag. One annotated with a TypedDict or a function stands
    for all the parameters of that, and gets a dict of those that have a value.
    """
    signature = inspect.signature(command).parameters
    groups = {
        name: list(parameters_of(each.annotation))
        for name, each in signature.items()
        if is_typeddict(each.annotation) or inspect.isfunction(each.annotation)
    }
    declared = {each.name: [each] for each in parameters_of(command)} | groups

    def run(**given: Any) -> Any:
        for name, members in declared.items():
            typed = [(each, given.pop(each.name)) for each in members]
            values = {each.name: _parse(each, value) for each, value in typed if value is not None}
            given[name] = values if name in groups else values.get(name)
        return command(**given)

    shown = [
        flag.replace(kind=KEYWORD)
        for name, own in signature.items()
        for flag in (map(_for_typer, declared[name]) if name in declared else [own])
    ]
    run.__signature__ = inspect.Signature(shown)  # type: ignore[attr-defined]
    return run


def with_none(flags: Mapping[str, Any]) -> Any:
    """Keyword arguments for Python, in which 'none' is None."""
    return {name: None if str(value).lower() == "none" else value for name, value in flags.items()}


def open_retriever(index: Path | None, *, create: bool = False, **flags: Any) -> "HybridRetriever":
    """The index in that folder, or with None a new one in memory."""
    from hybrid_retriever.retriever import HybridRetriever

    return HybridRetriever(index, create=create or index is None, **with_none(flags))


def parse_filters(tests: Sequence[str]) -> dict[str, Any]:
    """The values of `--filter`, as one filter."""
    return {"$and": list(map(_parse_test, tests))}


def _for_typer(parameter: Parameter) -> inspect.Parameter:
    name, kind, option, default = parameter
    if get_origin(kind) in (Sequence, Mapping):  # the flag is repeated
        kind, default = list[str], default or None
    help = f"{option.help} Example: {option.example}" if option.example else option.help
    if default is REQUIRED and not option.flags:
        shown = typer.Argument(metavar=option.metavar or name.upper(), help=help)
    else:
        flags = _flags(parameter) if option.flags or default is False else []  # False: no --no-NAME
        shown = typer.Option(*flags, metavar=option.metavar or METAVARS.get(kind), help=help)
    annotation = Annotated[kind, shown]  # type: ignore[valid-type]
    return inspect.Parameter(name, KEYWORD, default=default, annotation=annotation)


def _flags(parameter: Parameter) -> list[str]:
    return parameter.option.flags.split() or ["--" + parameter.name.replace("_", "-")]


def _parse(parameter: Parameter, typed: Any) -> Any:
    if parameter.name == "filter":
        return parse_filters(typed)
    if parameter.name in ("metadata", "request_fields", "query_fields"):
        return _parse_mapping(typed, _flags(parameter)[0])
    if parameter.name == "history":
        return [turn for each in typed for turn in _parse_turns(each)]
    if parameter.name == "language":
        return typed.lower()
    if get_origin(parameter.kind) is Mapping:
        return dict(_parse_pair(parameter, pair) for pair in typed)
    return typed


def _parse_pair(parameter: Parameter, pair: str) -> tuple[str, Any]:
    kind = get_args(parameter.kind)[1]
    try:
        key, value = pair.split("=", 1)
        if get_origin(kind) is Sequence:
            return key.strip(), value.split(",")
        return key.strip(), json.loads(value) if kind is Any else kind(value)
    except ValueError:
        flag, form = _flags(parameter)[0], parameter.option.example or parameter.option.metavar
        raise InputError(f"cannot read {flag} {pair}; write it like {form}") from None


def _parse_mapping(items: Sequence[str], flag: str) -> Any:
    """A value is read as a table's cell is, so 12 equals both the number and the text."""
    from hybrid_retriever.readers.cells import read_value

    if items == ["none"]:
        return {}
    if len(items) == 1 and items[0].lstrip().startswith("{"):
        return _parse_json(items[0], flag)
    values = defaultdict(list)
    for item in items:
        key, _, value = map(str.strip, item.partition("="))
        if not (key and value) or key.startswith("{"):  # as when a shell's variable is not set
            raise InputError(f"{flag} takes KEY=VALUE or one JSON object, not {item!r:.80}")
        values[key].append(read_value(value))
    return {key: each if len(each) > 1 else each[0] for key, each in values.items()}


def _parse_turns(typed: str) -> list[Any]:
    """The user's words, or in JSON a message or a list of them."""
    if not re.match(r'\s*(\{\s*"|\[\s*[]{"])', typed):
        return [typed]
    try:
        turns = json.loads(typed)
    except ValueError as error:
        raise InputError(f"--history {typed:.60} is not valid JSON: {error}") from None
    return turns if isinstance(turns, list) else [turns]


def _parse_test(test: str) -> Any:
    from hybrid_retriever.readers.cells import read_cell

    if test.lstrip().startswith("{"):
        return _parse_json(test, f"--filter {test}")
    if not (match := COMPARISON.fullmatch(test.strip())):
        raise InputError(f"--filter {test} has no operator; write KEY=VALUE, as in tenant=acme")
    key, operator, written = match[1], OPERATORS[match[2]], match[3]
    operand, kind, doubt = read_cell(written)  # as in a table, so that 3.10 is not 3.1
    if kind == "text":
        operand = written
        with suppress(ValueError):  # it may be JSON, such as null or "12"
            operand = json.loads(written, parse_constant=str)
    if operator in ("$in", "$nin"):
        # A shell leaves no quotes, so year=2024 stands for both the number and the string.
        return {key: {operator: [operand, written]}}
    if doubt:
        raise InputError(
            f"--filter {test}: {written} may be {doubt}; write it like 2024-12-31 or 1234.5"
        )
    size = getattr(operand, "size", None)  # of a padded number, such as 19.90
    return {key: {operator: size if isinstance(size, float) else operand}}


def _parse_json(text: str, name: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON: {error}") from None
