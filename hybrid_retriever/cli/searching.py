"""The commands that ask an index a question."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hybrid_retriever import calls, limits
from hybrid_retriever.calls import Option
from hybrid_retriever.cli import indexing
from hybrid_retriever.cli.options import Index, Json, ModelFlags, OptionalIndex, open_retriever
from hybrid_retriever.cli.output import note, note_unknown_keys, print_json, show
from hybrid_retriever.errors import InputError
from hybrid_retriever.text.display import printable

if TYPE_CHECKING:
    from hybrid_retriever.retriever import HybridRetriever

Sources = Annotated[
    list[Path] | None, typer.Argument(help="Files and folders to search, in place of --index.")
]


class SearchFlags(calls.QueryOptions, total=False):
    reranker: Annotated[
        str, Option("Use this cross-encoder for --rerank, which it implies.", "NAME")
    ]
    weights: Annotated[
        Mapping[str, float],
        Option(
            "Weigh the list sparse, dense, document, rerank, or a --ranking.",
            "LIST=WEIGHT",
            "--weight",
        ),
    ]
    settings: Annotated[
        Mapping[str, Any],
        Option("Set k1, b, depth or another ranking setting.", "NAME=VALUE", "--set"),
    ]


class FileFlags(indexing.ColumnFlags, ModelFlags, total=False):
    """For files that are searched with no index."""


def search_command(
    query: calls.Query,
    sources: Sources = None,
    *,
    index: OptionalIndex = None,
    k: calls.HitCount = 10,
    flags: SearchFlags,
    full: Annotated[bool, Option("Show whole passages instead of snippets.")] = False,
    json: Json = False,
    files: FileFlags,
) -> None:
    """Search an index, or files.

    With the query -, each line of standard input is a query. With --json, each query gets one line
    of output, which is its list of hits.

    Examples:
      hybrid-retriever search "why ERR_CONN_RESET?" --index kb --filter format=pdf
      hybrid-retriever search "how do I reset it?" docs/
      hybrid-retriever search - --index kb --json < questions.txt
    """
    from hybrid_retriever.cli.hits import print_hits
    from hybrid_retriever.context.sources import corrections_note

    options = _search_options(flags)
    with _open_or_index(index, sources, files, options) as retriever:
        for text in (line.strip() for line in _standard_input()) if query == "-" else [query]:
            hits = retriever.search(text, k, **options)
            if json:
                print_json(hits)
            elif text or query != "-":
                if query == "-":
                    print(printable(f"> {text}\n"), flush=True)
                corrections = hits[0].corrections if hits else {}
                _note_corrections(corrections)
                if corrections and not sys.stdout.isatty():  # its reader may not see the notes
                    print(printable(corrections_note(corrections)), end="\n\n", flush=True)
                print_hits(hits, full)
                if not hits:
                    note("No hits.")


def context_command(
    query: calls.Query,
    sources: Sources = None,
    *,
    index: OptionalIndex = None,
    max_tokens: calls.MaxTokens = 2000,
    k: Annotated[int | None, Option("The most hits. By default, all that fit.", "N", "-k")] = None,
    neighbours: calls.Neighbours = 0,
    parent: calls.Parent = False,
    min_on_topic: calls.MinOnTopic = None,
    flags: SearchFlags,
    json: Json = False,
    files: FileFlags,
) -> None:
    """Print the best passages as numbered sources for a prompt.

    Example:
      hybrid-retriever context "how do I reset it?" --index kb --max-tokens 1500
    """
    from hybrid_retriever.cli.hits import citation
    from hybrid_retriever.context.topic import THRESHOLD

    options = _search_options(flags)
    with _open_or_index(index, sources, files, options) as retriever:
        options |= {"neighbours": neighbours, "parent": parent, "min_on_topic": min_on_topic}
        context = retriever.context(_read_query(query), max_tokens, k=k, **options)
    if json:
        print_json(context)
        return
    floor = max(THRESHOLD, min_on_topic or 0)
    is_off_topic = context.on_topic is not None and context.on_topic < floor
    if is_off_topic:
        note(f"The index does not seem to cover this subject (on_topic {context.on_topic:.2f}).")
    if context.text:
        _note_corrections(context.corrections)
        print(printable(context.text), flush=True)
        if sys.stdout.isatty():  # a prompt has no use for ids, but its reader has
            note("")
            for source in context.sources:
                note(f"[{source.number}] is {'  '.join(citation(source))}".rstrip())
    elif not is_off_topic:
        note("No hits, or none that fit.")


def explain_command(
    query: calls.Query,
    id: calls.Id,
    *,
    index: Index,
    k: calls.HitCount | None = None,
    passage: calls.Quote = None,
    max_tokens: calls.Budget = None,
    neighbours: calls.Neighbours = 0,
    parent: calls.Parent = False,
    flags: SearchFlags,
    json: Json = False,
) -> None:
    """Say why a document ranks where it does, or is missing.

    Example:
      hybrid-retriever explain "how do I reset it?" docs/setup.md --index kb
    """
    options = _search_options(flags)
    with open_retriever(index) as retriever:
        note_unknown_keys(retriever, options.get("filter"), options.get("boost"))
        options |= {"max_tokens": max_tokens, "neighbours": neighbours, "parent": parent}
        show(retriever.explain(_read_query(query), id, k, passage=passage, **options), json)


def reading_command(name: str) -> Callable[..., None]:
    """The command for a reading call that has none of its own."""
    from hybrid_retriever.reader import Reader

    method = getattr(Reader, name)

    def command(arguments: method, index: Index, json: Json = False) -> None:  # type: ignore[valid-type]
        with open_retriever(index) as retriever:
            note_unknown_keys(retriever, arguments.get("filter"))  # type: ignore[attr-defined]
            if (result := getattr(retriever, name)(**arguments)) is None:
                raise InputError("there is no document with that id")
            show(result, json)

    return command


def _search_options(flags: SearchFlags) -> dict[str, Any]:
    from hybrid_retriever.settings import RankingOptions

    options: dict[str, Any] = dict(flags)
    settings = options.pop("settings", {})
    limits.refuse_unknown(settings, RankingOptions.__annotations__.keys() - {"weights"}, "setting")
    rerank = options.pop("reranker", None) or flags["rerank"] or "min_rerank_score" in flags
    return {**options, **settings, "rerank": rerank}


@contextmanager
def _open_or_index(
    index: Path | None, sources: list[Path] | None, files: FileFlags, options: dict[str, Any]
) -> Iterator["HybridRetriever"]:
    """The index, or else one of `sources` in memory, for a search with `options`."""
    if bool(index) == bool(sources):
        raise InputError(
            "give either --index DIR or files to search, and put quotes around a query of "
            "several words"
        )
    columns: dict[str, Any] = dict(files)
    recipe = {name: columns.pop(name) for name in files if name in ModelFlags.__annotations__}
    if index and columns:
        raise InputError("column options are for reading files; give them to the index command")
    is_sparse = options["mode"] == "sparse"
    if sources and is_sparse:
        recipe.setdefault("model", "none")
    with indexing.open_for_sources(index, sources, recipe) as retriever:
        if sources:
            synced = indexing.sync_files(retriever, sources, **indexing.read_options(columns))
            if synced.failed and not len(retriever):
                raise typer.Exit(1)
            indexing.embed_pending(retriever, synced, is_searchable=False)
        elif not is_sparse:  # numba can start while the model loads, which frees the GIL
            threading.Thread(target=_load_kernels, args=[retriever], daemon=True).start()
        note_unknown_keys(retriever, options.get("filter"), options.get("boost"))
        yield retriever


def _note_corrections(corrections: Mapping[str, str]) -> None:
    if corrections:
        changes = ", ".join(f"{better} for {typed}" for typed, better in corrections.items())
        note(f"Searched with {changes}; --no-typos keeps words as they are typed.")


def _load_kernels(retriever: "HybridRetriever") -> None:
    with suppress(Exception):  # the real search meets any fault again, and reports it
        retriever.search("first words", k=1, mode="sparse")


def _standard_input() -> Iterator[str]:
    return (line.lstrip("\ufeff") for line in sys.stdin)


def _read_query(query: str) -> str:
    return "".join(_standard_input()).strip() if query == "-" else query
