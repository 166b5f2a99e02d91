"""The commands that put files into an index, and take them out."""

import dataclasses
import math
import os
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypedDict

import typer

from hybrid_retriever.calls import Option
from hybrid_retriever.cli.options import Index, Json, RecipeFlags, open_retriever, with_none
from hybrid_retriever.cli.output import counted, note, print_json, progress
from hybrid_retriever.errors import InputError, PassagesRefused

if TYPE_CHECKING:
    from hybrid_retriever.retriever import HybridRetriever
    from hybrid_retriever.sync import SyncResult

SKIPPED_SHOWN = 5  # files that are named; --json has all
FIRST_ESTIMATE, ESTIMATE_EVERY = 10.0, 60.0  # seconds
METADATA_HELP = (
    "Add this metadata to every document of the source. Repeat it for more keys, or repeat one key "
    "for a list. It also takes one JSON object, or 'none' to clear the source's metadata."
)


class ColumnFlags(TypedDict, total=False):
    id_column: Annotated[
        str, Option("The column with the id, or 'none' to number the records.", "NAME")
    ]
    title_column: Annotated[str, Option("The column with the title, or 'none'.", "NAME")]
    text_columns: Annotated[
        Sequence[str],
        Option("The column with the text. Repeat it for more.", "NAME", "--text-column"),
    ]


class ReadFlags(ColumnFlags, total=False):
    id_prefix: Annotated[str, Option("Begin each id of the source with this. 'none' removes it.")]
    keep_as_text: Annotated[
        Sequence[str], Option("Do not read this column as numbers or dates.", "NAME")
    ]
    notation: Annotated[str, Option("What 01/02/2025 and 1.500 mean in a table.", "us|uk|eu")]
    encoding: Annotated[
        str, Option("Read text files in this encoding, and do not detect it.", "NAME")
    ]
    exclude: Annotated[
        Sequence[str], Option("Leave files out, as a line of .gitignore would.", "PATTERN")
    ]
    gitignore: Annotated[bool, Option("Leave out what .gitignore names. The default is on.")]


def index_command(
    index: Index,
    sources: Annotated[
        list[Path] | None, typer.Argument(help="Files and folders. By default, the index's own.")
    ] = None,
    *,
    recipe: RecipeFlags,
    reading: ReadFlags,
    metadata: Annotated[Mapping[str, Any] | None, Option(METADATA_HELP, "KEY=VALUE")] = None,
    base_url: Annotated[
        str | None, Option("The source's web address, for links. 'none' removes it.", "URL")
    ] = None,
    allow_deletes: Annotated[bool, Option("Confirm a large deletion, this once.")] = False,
    json: Json = False,
) -> int:
    """Index files and folders, or bring their index up to date.

    The index remembers its sources and their options. A later run reads only changed files, and
    removes the documents of deleted files. To remove most of a source, it needs --allow-deletes.
    A file that cannot be read keeps its documents, and makes the exit status 1.

    You can search the text while it is being embedded. If you stop the command, the next run
    resumes.

    Examples:
      hybrid-retriever index docs/ notes.md --index kb
      hybrid-retriever index faq.csv --index kb --title-column question --text-column answer
      hybrid-retriever index hr/ --index kb --metadata access=hr --base-url https://example.com/hr
      hybrid-retriever index --index kb
    """
    from hybrid_retriever.sync.sources import check_metadata

    base_url = "" if base_url == "none" else base_url
    check_metadata(metadata, base_url)  # before an index is made
    options = read_options(reading) | {"metadata": metadata, "base_url": base_url}
    with open_for_sources(index, sources, recipe) as retriever:
        result = sync_files(retriever, sources, allow_deletes=allow_deletes, **options)
        embedded = embed_pending(retriever, result)
        documents = len(retriever)
    if json:
        print_json(dataclasses.asdict(result) | {"documents": documents, "embedded": embedded})
    else:
        failures = f"; {len(result.failed):,} failed" if result.failed else ""
        print(
            f"Read {result.files_read:,} of {counted(result.files, 'file')}{failures}. "
            f"{counted(result.added, 'document')} added, {result.updated:,} updated, "
            f"{result.removed:,} removed; the index has {documents:,}."
        )
    return 1 if result.failed else 0


def forget_command(
    index: Index,
    sources: Annotated[
        list[Path], typer.Argument(help="Sources as `info` lists them, or paths inside them.")
    ],
) -> None:
    """Remove sources and their documents from an index.

    The files stay on disk. For a path inside a source, it removes only that path's documents, and
    the next `index` reads the path again.

    Example:
      hybrid-retriever forget old-docs/ --index kb
    """
    from hybrid_retriever.sync import forget

    with open_retriever(index) as retriever:
        removed = forget(retriever, sources)
        print(f"{counted(removed, 'document')} removed; the index has {len(retriever):,}.")


def read_options(flags: Mapping[str, Any]) -> Any:
    from hybrid_retriever.readers.files import checked_options

    return checked_options(with_none(flags))


def open_for_sources(
    index: Path | None, sources: list[Path] | None, recipe: Mapping[str, Any]
) -> "HybridRetriever":
    """Like `open_retriever`, but a mistyped source or model leaves no new index behind."""
    if not sources:
        return open_retriever(index, **recipe)
    from hybrid_retriever.models.encoders import preloaded_model
    from hybrid_retriever.readers.folders import INDEX_MARK, as_named
    from hybrid_retriever.settings import MODEL_OPTIONS

    for source in sources:
        if os.path.exists(as_named(source) / INDEX_MARK):
            raise InputError(f"{source} is an index, not a source; give it as --index {source}")
    options = with_none(recipe)
    if options.get("model") and not (index and any(index.glob("*"))):
        own = {name: options.get(name) for name in MODEL_OPTIONS}
        options["model"] = preloaded_model(options["model"], **own)
    return open_retriever(index, create=True, **options)


def embed_pending(
    retriever: "HybridRetriever", result: "SyncResult", is_searchable: bool = True
) -> int:
    """Catch up with a progress bar or, where there is no terminal, with a line now and then."""
    total = retriever.pending()
    if total and is_searchable:
        note(
            f"The index can be searched now. Embedding {counted(total, 'passage')}; "
            "if you stop, run `hybrid-retriever index` on it to go on."
        )
    done, started, next_line = 0, time.monotonic(), FIRST_ESTIMATE
    with progress("Embedding", total) as advance:

        def report(count: int) -> None:
            nonlocal done, next_line
            advance(count)
            done += count
            seconds = time.monotonic() - started
            if 0 < done < total and seconds >= next_line and not sys.stderr.isatty():
                minutes = math.ceil(seconds * (total - done) / done / 60)
                note(f"Embedded {done:,} of {total:,}; about {counted(minutes, 'minute')} left.")
                next_line = seconds + ESTIMATE_EVERY

        try:
            retriever.catch_up(progress=report)
        except PassagesRefused as refusal:  # the log has named them
            result.add_refused(retriever, refusal)
    return done


def sync_files(
    retriever: "HybridRetriever", sources: list[Path] | None, **options: Any
) -> "SyncResult":
    """Sync the text with a progress bar, and say what was left out."""
    from hybrid_retriever.sync import sync

    with progress("Indexing") as advance:
        result = sync(retriever, sources or None, wait=False, progress=advance, **options)
    for name, remarks in result.notes.items():
        for remark in remarks:
            note(f"note: {name}: {remark}")
    for name, cause in result.failed.items():
        note(f"error: {name}: {cause}")
    names = sorted(result.skipped, key=lambda name: "/." in name)  # hidden ones matter least
    more = f" and {len(names) - SKIPPED_SHOWN:,} more" if len(names) > SKIPPED_SHOWN else ""
    skipped = ", ".join(names[:SKIPPED_SHOWN]) + more
    if not (result.files or result.removed or result.failed):
        if not sources and retriever.pending():  # of documents that were added in Python
            return result
        if not sources:
            raise InputError("this index has no files to sync; name a file or folder")
        raise InputError(
            f"found no files to read{f', only {skipped}' if names else ''}; hidden files, links "
            "and what .gitignore names are left out (see --no-gitignore)"
        )
    if names and result.files_read:
        note(f"Skipped {skipped}.")
    return result
