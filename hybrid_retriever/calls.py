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

Query = Annotated[str, Option("The question or keywords, or - to read standard input.")]
Id = Annotated[str, Option("The document's id, as hits and `list` show it.")]
HitCount = Annotated[int, Option("The number of hits.", flags="-k", least=1, most_served=100)]
MaxTokens = Annotated[int, Option("The most tokens in the context.", least=1, most_served=16_000)]
Budget = Annotated[
    int | None,
    Option(
        "Also say whether a context of this size holds the passage.", least=1, most_served=16_000
    ),
]
Neighbours = Annotated[int, Option("Add this many passages on either side of a hit.", most=10)]
Parent = Annotated[bool, Option("Give each hit's whole document, where it fits.")]
MinOnTopic = Annotated[
    float | None, Option("Give nothing for a question on another subject. Try 0.5.", "P", most=1)
]
Quote = Annotated[str | tuple[int, int] | None, Option("Explain the passage that has these words.")]
Pattern = Annotated[str, Option("The exact text to find, within one line.")]
IsRegex = Annotated[bool, Option("The pattern is a regular expression, in RE2's syntax.")]
IgnoreCase = Annotated[bool, Option("Ignore the case of letters.")]
LineCount = Annotated[int, Option("The most lines to return.", most_served=1000)]
Link = Annotated[str, Option("A link, or an id with #L10-L20, #page=3 or #anchor.")]
Prefix = Annotated[str, Option("List only ids that begin with this, such as docs/.")]
FILTER_HELP = (
    "Use only documents whose metadata passes this test: KEY=VALUE (or != < <= > >=), or a filter "
    "in JSON. If it is repeated, all tests must hold."
)
HISTORY_HELP = "A chat's earlier turns, oldest first: the user's words, or messages in JSON."
Where = Annotated[Mapping[str, Any] | None, Option(FILTER_HELP, "TEST", "--filter -f")]


class QueryOptions(TypedDict, total=False):
    """The options of a search, but for the ranking settings, which an index can also store."""

    filter: Where
    phrases: Annotated[
        Texts, Option("Require this phrase in every hit.", "WORDS", "--phrase", default=())
    ]
    mode: Annotated[
        Mode, Option("Match by keywords (sparse), by meaning (dense) or by both.", default="hybrid")
    ]
    unit: Annotated[Unit, Option("Rank passages, or whole documents.", default="passage")]
    typos: Annotated[
        bool | None, Option("Correct misspelled words. The default is on, except in sparse mode.")
    ]
    history: Annotated[
        History,
        Option(HISTORY_HELP, "TURN", default=(), most_served=1000),
    ]
    phrasings: Annotated[
        Texts, Option("Also search for this other wording.", flags="--phrasing", default=())
    ]
    boost: Annotated[
        Mapping[str, float],
        Option(
            "Favour documents with the largest or latest value of this metadata key.",
            "KEY=WEIGHT",
            default={},
            example="published=0.3",
        ),
    ]
    rankings: Annotated[
        Mapping[str, Sequence[str]],
        Option(
            "Also fuse your own list of documents, best first.",
            "NAME=ID,ID...",
            "--ranking",
            default={},
        ),
    ]
    rerank: Annotated[
        bool | Any, Option("Reorder the best hits with a cross-encoder.", default=False)
    ]
    diversity: Annotated[
        float, Option("Move near copies of better hits down.", "0..1", default=0, most=1)
    ]
    highlight: Annotated[bool, Option("Give each hit its matches and snippet.", default=True)]
    max_per_document: Annotated[
        int | None,
        Option("Keep at most this many passages of a document.", least=1, most_served=100),
    ]
    min_similarity: Annotated[
        float | None,
        Option("Drop hits whose cosine to the query is lower.", "COSINE", least=-1, most=1),
    ]
    min_rerank_score: Annotated[
        float | None, Option("Drop hits that the reranker scores lower.", "SCORE", least=-1e6)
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
    "grep": ReadingCall("Find every line that holds a pattern."),
    "outline": ReadingCall("List a document's sections or definitions.", "sections"),
    "excerpt": ReadingCall("Show the text at a link."),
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
