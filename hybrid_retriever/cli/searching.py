"""The commands that ask an index a question."""

import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hybrid_retriever.cli.indexing import (
    IdColumnOption,
    TextColumnOption,
    TitleColumnOption,
    embed_pending,
    open_for_sources,
    read_options,
    sync_files,
)
from hybrid_retriever.cli.options import (
    IndexOption,
    JsonOption,
    LanguageOption,
    ModelOption,
    OptionalIndexOption,
    note,
    note_unknown_keys,
    open_retriever,
    print_json,
)
from hybrid_retriever.cli.search_options import with_search_options
from hybrid_retriever.errors import InputError
from hybrid_retriever.text.display import printable

if TYPE_CHECKING:
    from hybrid_retriever.documents import Hit
    from hybrid_retriever.retriever import HybridRetriever

QueryArgument = Annotated[
    str, typer.Argument(metavar="QUERY", help="Plain text, or - to read standard input.")
]
SourcesArgument = Annotated[
    list[Path] | None,
    typer.Argument(help="Files and folders to search, with no index."),
]
CountOption = Annotated[int, typer.Option("-k", metavar="N", help="How many hits.")]


@with_search_options
def search_command(
    query: QueryArgument,
    sources: SourcesArgument = None,
    index: OptionalIndexOption = None,
    k: CountOption = 10,
    *,
    options: dict[str, Any],
    full: Annotated[bool, typer.Option("--full", help="Show whole passages.")] = False,
    json: JsonOption = False,
    model: ModelOption = None,
    language: LanguageOption = None,
    id_column: IdColumnOption = None,
    title_column: TitleColumnOption = None,
    text_column: TextColumnOption = None,
) -> None:
    """Search an index, or files.

    From standard input, each line is a query. With --json, each gets one line: its list of hits.

    \b
    Examples:
      hybrid-retriever search "why ERR_CONN_RESET?" --index kb --filter format=pdf
      hybrid-retriever search "how do I reset it?" docs/
      hybrid-retriever search - --index kb --json < questions.txt
    """
    from hybrid_retriever.cli.hits import HitPrinter

    columns = (id_column, title_column, text_column)
    with _searchable(index, sources, options["mode"], model, language, columns) as retriever:
        _note_unknown_keys(retriever, options)
        for text in (line.strip() for line in _standard_input()) if query == "-" else [query]:
            hits = retriever.search(text, k, **options)
            if json:
                print_json(hits)
            elif text or query != "-":
                if query == "-":
                    print(printable(f"> {text}\n"), flush=True)
                corrections = _noted_corrections(hits)
                HitPrinter(retriever.analyzer, " ".join([text, *corrections]), full).print(hits)
                if not hits:
                    note("No hits.")


@with_search_options
def context_command(
    query: QueryArgument,
    sources: SourcesArgument = None,
    index: OptionalIndexOption = None,
    max_tokens: Annotated[
        int, typer.Option(metavar="N", help="The budget, labels and all.")
    ] = 2000,
    k: Annotated[
        int | None, typer.Option("-k", metavar="N", help="How many hits. By default, all that fit.")
    ] = None,
    neighbours: Annotated[
        int, typer.Option(metavar="N", help="Add this many passages on either side of a hit.")
    ] = 0,
    parent: Annotated[
        bool, typer.Option("--parent", help="Give whole documents, where they fit.")
    ] = False,
    min_on_topic: Annotated[
        float | None,
        typer.Option(metavar="P", help="Print nothing for a question on another subject; try 0.5."),
    ] = None,
    *,
    options: dict[str, Any],
    json: JsonOption = False,
    model: ModelOption = None,
    language: LanguageOption = None,
    id_column: IdColumnOption = None,
    title_column: TitleColumnOption = None,
    text_column: TextColumnOption = None,
) -> None:
    """Print the best passages as numbered sources, ready for a prompt.

    \b
    Example:
      hybrid-retriever context "how do I reset it?" --index kb --max-tokens 1500
    """
    from hybrid_retriever.cli.hits import citation
    from hybrid_retriever.context.topic import THRESHOLD

    columns = (id_column, title_column, text_column)
    with _searchable(index, sources, options["mode"], model, language, columns) as retriever:
        _note_unknown_keys(retriever, options)
        options |= {"neighbours": neighbours, "parent": parent, "min_on_topic": min_on_topic}
        context = retriever.context(_whole(query), max_tokens, k=k, **options)
    if json:
        print_json(context)
        return
    is_stray = context.on_topic is not None and context.on_topic < max(THRESHOLD, min_on_topic or 0)
    if is_stray:
        note(f"The index does not seem to cover this subject (on_topic {context.on_topic:.2f}).")
    if context.text:
        _noted_corrections(context.sources)
        print(printable(context.text), flush=True)
        if sys.stdout.isatty():  # a prompt has no use for ids, but its reader has
            note("")
            for source in context.sources:
                note(f"[{source.number}] is {'  '.join(citation(source))}".rstrip())
    elif not is_stray:
        note("No hits, or none that fit.")


@with_search_options
def explain_command(
    query: QueryArgument,
    id: Annotated[str, typer.Argument(metavar="ID", help="A document's, as hits show it.")],
    index: IndexOption,
    k: CountOption = 10,
    passage: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Explain the passage that has these words.")
    ] = None,
    *,
    options: dict[str, Any],
    json: JsonOption = False,
) -> None:
    """Say why a document ranks where it does, or why it was not found.

    \b
    Example:
      hybrid-retriever explain "how do I reset it?" docs/setup.md --index kb
    """

    with open_retriever(index) as retriever:
        _note_unknown_keys(retriever, options)
        explanation = retriever.explain(_whole(query), id, k, passage=passage, **options)
    if json:
        print_json(explanation)
    else:
        print(explanation)


@contextmanager
def _searchable(
    index: Path | None,
    sources: list[Path] | None,
    mode: str,
    model: str | None,
    language: str | None,
    columns: tuple[str | None, str | None, list[str] | None],
) -> Iterator["HybridRetriever"]:
    if bool(index) == bool(sources):
        raise InputError(
            "give either --index DIR or files to search, and put quotes around a query of "
            "several words"
        )
    if index:
        if any(columns):
            raise InputError("column options are for reading files; give them to the index command")
        with open_retriever(index, model=model, language=language) as retriever:
            if mode != "sparse":  # numba can start while the model loads, which frees the GIL
                threading.Thread(target=_load_kernels, args=[retriever], daemon=True).start()
            yield retriever
        return
    model = "none" if mode == "sparse" and not model else model
    with open_for_sources(None, sources, model, language=language) as retriever:
        if sync_files(retriever, sources, read_options(*columns)).failed and not len(retriever):
            raise typer.Exit(1)
        embed_pending(retriever, is_searchable=False)
        yield retriever


def _note_unknown_keys(retriever: "HybridRetriever", options: dict[str, Any]) -> None:
    note_unknown_keys(retriever, options["filter"])
    note_unknown_keys(retriever, options["boost"])


def _noted_corrections(hits: Sequence["Hit"]) -> list[str]:
    """Say which words were searched for in place of those typed, and return them."""
    corrections = hits[0].corrections if hits else {}
    if corrections:
        changes = ", ".join(f"{better} for {typed}" for typed, better in corrections.items())
        note(f"Searched with {changes}; --no-typos keeps words as they are typed.")
    return list(corrections.values())


def _load_kernels(retriever: "HybridRetriever") -> None:
    with suppress(Exception):  # the real search meets any fault again, and reports it
        retriever.search("first words", k=1, mode="sparse")


def _standard_input() -> Iterator[str]:
    return (line.lstrip("\ufeff") for line in sys.stdin)


def _whole(query: str) -> str:
    return "".join(_standard_input()).strip() if query == "-" else query
