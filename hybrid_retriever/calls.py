"""The search options and reading calls, declared once for Python, the command, HTTP and MCP.

A new search option is one field of `QueryOptions`. A new reading call is a method of `Reader` and
one entry of `READING_CALLS`; those of its parameters that carry an `Option` are offered. The
command imports this module for its help, so it imports nothing heavy.
"""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from types import UnionType
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, Union, get_args, get_origin

REQUIRED = inspect.Parameter.empty
WRAPPERS = (Annotated, Union, UnionType)


@dataclass(frozen=True, eq=False)
class Option:
    """Describes the parameter that it annotates. Outside Python, a union is its first type."""

    help: str
    metavar: str | None = None
    flags: str = ""  # in the command, if they are not its name
    _: KW_ONLY
    default: Any = None  # of a field; a function's parameter has its own
    least: float = 0
    most: float = 1e6
    most_served: int | None = None  # a stricter limit for HTTP, on a number or a list's length
    example: str = ""  # of a mapping, as the command takes it


Mode = Literal["hybrid", "sparse", "dense"]
Unit = Literal["passage", "document"]
Texts = Sequence[str] | str
History = Sequence[str | Mapping[str, Any]] | Iterable[Any] | None  # or a framework's messages

Query = Annotated[str, Option("Plain text, or - to read standard input.")]
Id = Annotated[str, Option("A document's, as hits and `list` show it.")]
HitCount = Annotated[int, Option("How many hits.", flags="-k", least=1, most_served=100)]
MaxTokens = Annotated[int, Option("The budget, labels and all.", least=1, most_served=16_000)]
Budget = Annotated[
    int | None, Option("Say whether a context of this size holds it.", least=1, most_served=16_000)
]
Neighbours = Annotated[int, Option("Add this many passages on either side of a hit.", most=10)]
Parent = Annotated[bool, Option("Give whole documents, where they fit.")]
MinOnTopic = Annotated[
    float | None, Option("Print nothing for a question on another subject; try 0.5.", "P", most=1)
]
Quote = Annotated[str | tuple[int, int] | None, Option("Explain the passage that has these words.")]
Pattern = Annotated[str, Option("The exact text to find, within one line.")]
IsRegex = Annotated[bool, Option("The pattern is a regular expression, in RE2's syntax.")]
IgnoreCase = Annotated[bool, Option("Match capitals and small letters alike.")]
LineCount = Annotated[int, Option("The most lines to give.", most_served=1000)]
Link = Annotated[str, Option("A link, or an id with #L10-L20, #page=3 or #anchor.")]
Prefix = Annotated[str, Option("Only ids that begin with this, such as docs/.")]
FILTER_HELP = "On metadata: KEY=VALUE (or != < <= > >=), or a filter in JSON. Repeat it for 'and'."
HISTORY_HELP = "A chat's earlier turns, oldest first: the user's words, or messages in JSON."
Where = Annotated[Mapping[str, Any] | None, Option(FILTER_HELP, "TEST", "--filter -f")]


class QueryOptions(TypedDict, total=False):
    """The options of a search, but for the ranking settings, which an index can also store."""

    filter: Where
    phrases: Annotated[
        Texts, Option("Words that a hit must have, in order.", "WORDS", "--phrase", default=())
    ]
    mode: Annotated[Mode, Option("Both legs, keywords alone, or vectors alone.", default="hybrid")]
    unit: Annotated[Unit, Option("With 'document', each appears once.", default="passage")]
    typos: Annotated[bool | None, Option("Correct misspelled words. Off in sparse mode.")]
    history: Annotated[
        History,
        Option(HISTORY_HELP, "TURN", default=(), most_served=1000),
    ]
    phrasings: Annotated[
        Texts, Option("Also search for this other wording.", flags="--phrasing", default=())
    ]
    boost: Annotated[
        Mapping[str, float],
        Option("Favour the largest or latest.", "KEY=WEIGHT", default={}, example="published=0.3"),
    ]
    rankings: Annotated[
        Mapping[str, Sequence[str]],
        Option("Fuse your own list, best first.", "NAME=ID,ID...", "--ranking", default={}),
    ]
    rerank: Annotated[bool | Any, Option("Reorder with a cross-encoder.", default=False)]
    diversity: Annotated[
        float, Option("Prefer passages unlike those above them.", "0..1", default=0, most=1)
    ]
    highlight: Annotated[bool, Option("Give each hit its matches and snippet.", default=True)]
    max_per_document: Annotated[
        int | None, Option("The most passages of one document.", least=1, most_served=100)
    ]
    min_similarity: Annotated[
        float | None, Option("Drop passages less like the query.", "COSINE", least=-1, most=1)
    ]
    min_rerank_score: Annotated[
        float | None, Option("Rerank, and drop passages that score less.", "SCORE", least=-1e6)
    ]


class ReadingCall(NamedTuple):
    summary: str
    key: str = ""  # of the result in an HTTP answer, if that is no object; by default, the name


READING_CALLS = {
    "search": ReadingCall("The passages that best match a query, best first.", "hits"),
    "context": ReadingCall("The best passages as numbered sources, ready for a prompt."),
    "explain": ReadingCall("Why a document ranks where it does in a search, or why it is missing."),
    "get": ReadingCall("A document as it was added. One outside the scope looks missing."),
    "ids": ReadingCall("The ids of the documents, in order."),
    "grep": ReadingCall("Every line that holds a pattern, in order of id."),
    "outline": ReadingCall("A document's sections or definitions, with their links.", "sections"),
    "excerpt": ReadingCall("The text at a link."),
}


class Parameter(NamedTuple):
    name: str
    kind: Any
    option: Option
    default: Any


def parameters_of(declaration: Any) -> Iterator[Parameter]:
    """The parameters of a function, or the fields of a TypedDict, that carry an `Option`."""
    if inspect.isclass(declaration):
        for name, hint in declaration.__annotations__.items():
            if option := option_in(hint):
                yield Parameter(name, first_type(hint), option, option.default)
        return
    for each in inspect.signature(declaration, eval_str=True).parameters.values():
        if each.kind is each.VAR_KEYWORD:  # as in **options: Unpack[SearchOptions]
            yield from parameters_of(*get_args(each.annotation))
        elif option := option_in(each.annotation):
            yield Parameter(each.name, first_type(each.annotation), option, each.default)


def option_in(hint: Any) -> Option | None:
    if get_origin(hint) in WRAPPERS:
        return next(filter(None, map(option_in, get_args(hint))), None)
    return hint if isinstance(hint, Option) else None


def first_type(hint: Any) -> Any:
    return first_type(get_args(hint)[0]) if get_origin(hint) in WRAPPERS else hint
