"""The commands that inspect and maintain an index."""

from pathlib import Path
from typing import Annotated, Any

import typer

from hybrid_retriever.calls import Option
from hybrid_retriever.cli.options import Index, Json, RecipeFlags, open_retriever, with_none
from hybrid_retriever.cli.output import counted, note, print_json, progress
from hybrid_retriever.errors import StorageError
from hybrid_retriever.text.display import printable


def info_command(index: Index, json: Json = False) -> None:
    """Show an index's size, settings and sources.

    Example:
      hybrid-retriever info --index kb
    """
    from hybrid_retriever.settings import MODEL_OPTIONS
    from hybrid_retriever.store.sync_state import SyncState

    with open_retriever(index) as retriever:
        facts, has_weights = retriever.info(), bool(retriever.ranking.weights)
        sources = SyncState(retriever.local.store.catalogue).sources()
    facts["bytes"] = _size(index)
    if json:
        print_json(facts | {"sources": {source.name: str(source.root) for source in sources}})
        return
    facts["passage_tokens"] = facts["passage_tokens"] or "automatic"
    facts["weights"] = facts["weights"] if has_weights else "automatic"
    facts["passages_in_other_languages"] = facts.pop("unreadable_passages")
    for name in MODEL_OPTIONS:  # quoted, since a space at the end of a prompt counts
        if (value := facts.pop(name)) is not None:
            facts[name] = repr(value)
    for name in facts.pop("chosen"):
        facts[name] = f"{_as_text(facts[name])} (chosen by the first documents)"
    for name in facts.pop("undecided"):
        facts[name] = "to be chosen by the first documents"
    rows = [(name.replace("_", " "), _as_text(value)) for name, value in facts.items()]
    rows += [("source", f"{source.name} = {source.root}") for source in sources]
    width = max(len(name) for name, _ in rows)
    for name, value in rows:
        print(printable(f"{name:{width}}  {value}"))


def check_command(
    index: Index,
    repair: Annotated[bool, Option("Rebuild what is damaged from the stored text.")] = False,
) -> None:
    """Verify every file of an index. The status is 1 if damage remains.

    Example:
      hybrid-retriever check --index kb --repair
    """
    from hybrid_retriever.retriever import HybridRetriever

    with progress("Checking"):
        faults = HybridRetriever.check(index, repair=repair)
    for fault in faults:
        note(fault)
    if faults and not repair:
        raise StorageError(f"found {counted(len(faults), 'fault')}; run check --repair")
    print(f"Repaired {counted(len(faults), 'fault')}." if faults else "No faults.")


def compact_command(index: Index) -> None:
    """Merge segments, and erase deleted text from the disk.

    Example:
      hybrid-retriever compact --index kb
    """
    with open_retriever(index) as retriever, progress("Compacting"):
        before = _size(index)
        retriever.compact()
    print(f"Compacted from {before / 1e6:,.1f} MB to {_size(index) / 1e6:,.1f} MB.")


def save_command(
    destination: Annotated[Path, typer.Argument(help="A new or empty folder.")], index: Index
) -> None:
    """Copy an index, even while it is in use. The copy is an index too.

    Example:
      hybrid-retriever save backups/monday --index kb
    """
    with open_retriever(index) as retriever, progress("Saving"):
        retriever.save(destination)
    print(printable(f"Saved {_size(destination) / 1e6:,.1f} MB in {destination}."))


def reindex_command(index: Index, recipe: RecipeFlags) -> None:
    """Rebuild an index with another model or settings.

    It works from the stored text, and searches go on meanwhile. If it fails, nothing is changed.

    Example:
      hybrid-retriever reindex --index kb --model sentence-transformers/all-MiniLM-L6-v2
    """
    with open_retriever(index) as retriever:
        with progress("Reindexing", len(retriever)) as advance:
            retriever.reindex(progress=advance, **with_none(recipe))
        print(f"Reindexed {counted(len(retriever), 'document')}.")


def _size(index: Path) -> int:
    return sum(file.stat().st_size for file in index.expanduser().iterdir())


def _as_text(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {_as_text(each)}" for name, each in value.items()) or "none"
    if isinstance(value, list):
        return ", ".join(value) or "any"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:,}" if isinstance(value, int) else "none" if value is None else str(value)
