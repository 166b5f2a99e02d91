"""`sync` and `forget`."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeAlias, Unpack

from hybrid_retriever.errors import InputError, PassagesRefused
from hybrid_retriever.origin import folders_of
from hybrid_retriever.parallel import ThreadLock
from hybrid_retriever.readers.files import (
    Converter,
    File,
    ReadOptions,
    checked_options,
    converters_in,
    merged_options,
)
from hybrid_retriever.readers.folders import as_named, list_files, locate
from hybrid_retriever.readers.formats import ending
from hybrid_retriever.retriever import HybridRetriever
from hybrid_retriever.store.files import os_errors
from hybrid_retriever.store.sync_state import SyncedSource, SyncState
from hybrid_retriever.sync.access import AccessCheck
from hybrid_retriever.sync.changes import SyncResult
from hybrid_retriever.sync.run import ByteProgress, Run
from hybrid_retriever.sync.sources import Metadata, Sources, check_metadata

log = logging.getLogger(__name__)

Paths: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_in_memory = ThreadLock()


def sync(
    retriever: HybridRetriever,
    sources: Paths | None = None,
    *,
    metadata: Metadata | None = None,
    base_url: str | None = None,
    allow_deletes: bool = False,
    wait: bool = True,
    progress: ByteProgress | None = None,
    **options: Unpack[ReadOptions],
) -> SyncResult:
    """Index what is new or changed in `sources`, and remove what is gone from them.

    With no `sources` it takes all that the index knows. A source remembers its `options`. A file
    that cannot be read keeps its documents, and is named in the result. So does a file or source
    that has become empty, or has lost most of its documents, unless you pass `allow_deletes`.

    Each document gets `metadata`: a mapping, which the source remembers, or a function of the
    file's path, which each later sync needs again. `base_url` is where the source is on the web.
    `id_prefix` goes before each of its ids, so that two sources can both have a record 1.

    All text is committed first, and can be searched while it is embedded. `wait=False` leaves that
    to `catch_up`. `progress` is called with the bytes newly indexed and the bytes in all.
    """
    given = checked_options(options)
    check_metadata(metadata, base_url)
    paths = None if sources is None else _paths(sources, must_exist=True)
    report = progress or (lambda done, total: None)
    embeds = wait and retriever.has_model  # then that takes nearly all the time
    with _locked_state(retriever) as state:
        known = Sources(state.sources())
        # Outer ones first, and a folder before a link to it.
        ordered = sorted(paths or (), key=lambda path: (locate(path), path != locate(path), path))
        before = set(known)
        names = before if paths is None else set(map(known.register, ordered))
        prefixes = {source.options.get("id_prefix") or "" for source in known.values()}
        if paths is None and "id_prefix" in given and len(prefixes) > 1:
            raise InputError(
                "the sources differ in their id_prefix; name those that should get this value"
            )
        if fresh := {name for name in names - before if not known.around(known[name].root)}:
            # One that was forgotten starts anew. Until then, its metadata follows its texts.
            state.drop_labels(lambda giver: not fresh.isdisjoint([giver, *folders_of(giver)]))
        for name in names:
            known[name] = known[name]._replace(options=merged_options(known[name].options, given))
        labelled = _all_to_label(known, metadata, base_url) if paths is None else names
        known.give(labelled, metadata, base_url, state.givers() if metadata else set())
        if cleared := labelled if metadata == {} else set():
            state.drop_labels(cleared.__contains__)
        chosen = known.within(names | {known.owners[known[name].root] for name in names})
        state.save_sources(chosen)
        read_progress = (lambda done, total: report(0, total)) if embeds else report
        run = Run(retriever, state, known, allow_deletes, read_progress)
        deleted = _compare(chosen, known, run, converters_in(options))
        held = run.execute(AccessCheck(retriever.get, state, known, cleared))
        _relabel_failed(chosen, known, run, held)
        if deleted:
            state.remove_sources(deleted - known.group(state.files()).keys())
    if wait:
        try:
            _embed(retriever, report, run.bytes_in_all if embeds else 0)
        except PassagesRefused as refusal:
            run.result.add_refused(retriever, refusal)
    return run.result


def forget(retriever: HybridRetriever, sources: Paths) -> int:
    """Remove sources, which need not exist any more. Returns how many documents they had.

    Of a file or folder inside a source, it removes the documents. The next sync reads whatever is
    still there, with the metadata that it had been given.
    """
    paths = _paths(sources, must_exist=False)
    with _locked_state(retriever) as state:
        known = Sources(state.sources())
        run, chosen, gone = Run(retriever, state, known, allow_deletes=True), [], set()
        for path in paths:
            source = known.find(path)
            name = source.name if source else known.name_inside(known.locate(path))
            files = {file for file in run.known if name in (file, *folders_of(file))}
            if not (name and (source or files)):
                listed = ", ".join(map(str, known.owners)) or "none"
                raise InputError(
                    f"{path} is not a source of this index, nor indexed as part of one; the "
                    f"sources are: {listed:.500}"
                )
            gone |= files
            chosen += known.within({name})
        by_source = known.group(run.known)
        run.deletions.remove_files(gone.union(*(by_source[source.name] for source in chosen)))
        rest = Sources(source for source in known.values() if source not in chosen)
        state.remove_sources([each.name for each in chosen if not rest.restricts_a_part(each)])
    return run.result.removed


def _embed(retriever: HybridRetriever, progress: ByteProgress, size: int) -> None:
    """Report `size` bytes as indexed, in step with the vectors."""
    pending = retriever.pending()
    embedded = reported = 0
    if pending:
        log.info("The index can be searched, while %d passages are embedded", pending)

    def report(count: int) -> None:
        nonlocal embedded, reported
        embedded += count
        due = size if embedded >= pending else size * embedded // pending
        if size:
            progress(due - reported, size)
        reported = due

    retriever.catch_up(progress=report)
    if reported < size:
        report(pending)


def _paths(sources: Paths, must_exist: bool) -> set[Path]:
    many = isinstance(sources, Iterable) and not isinstance(sources, str | bytes)
    listed: Iterable[Path] = sources if many else [sources]  # type: ignore[assignment,list-item]
    return {as_named(source, must_exist=must_exist) for source in listed}


@contextmanager
def _locked_state(retriever: HybridRetriever) -> Iterator[SyncState]:
    """Syncs take turns. Searches and other writes go on."""
    from filelock import FileLock, Timeout

    store = retriever.local.store
    store.snapshot_for_write()
    folder = store.path
    lock = FileLock(folder / "sync.lock") if folder else _in_memory()
    with os_errors(folder):
        try:
            lock.acquire(blocking=folder is None)
        except Timeout:
            log.info("Waiting for another sync of %s", folder)
            lock.acquire()
    try:
        yield SyncState(store.catalogue)
    finally:
        lock.release()


def _all_to_label(sources: Sources, metadata: Metadata | None, base_url: str | None) -> set[str]:
    """For a sync that names no sources. It must not give one tenant's metadata to another."""
    has = {
        name: source.metadata
        for name, source in sources.items()
        if source.metadata.gives_keys or not sources.around(source.root)
    }
    if metadata is not None and len({each._replace(base_url="") for each in has.values()}) > 1:
        raise InputError(
            "the sources differ in their metadata; name those that should get this value"
        )
    if base_url is not None and len({each.base_url for each in has.values()}) > 1:
        raise InputError(
            "the sources differ in their base_url; name those that should get this value"
        )
    return set(has)


def _compare(
    chosen: list[SyncedSource], sources: Sources, run: Run, converters: dict[str, Converter | None]
) -> set[str]:
    """Tell `run` what has changed. Returns the sources that were deleted, and need not be kept."""
    deleted, files = set(), sources.group(run.known)
    for source in sorted(chosen, key=lambda source: source.root):
        name, root = source.name, source.root
        inner = sources.name_inside(root) or name  # as the source around it calls it
        if sources.owners[root] != name:  # another source has the same files
            run.deletions.remove_files(files[name])
        elif os.path.exists(root):
            try:
                label = sources.labeller(source)
            except InputError as error:
                run.result.failed[name] = str(error)
                continue
            listing = list_files(root, name, source.options, sources.owners)
            for file in listing.files if converters else ():
                file.converter = converters.get(ending(file.path))
            run.compare(name, listing, label, files[name])
        elif _was_deleted(root, sources) and not run.deletions.is_in_empty(inner):
            run.deletions.gone.update(files[name])
            if not sources.restricts_a_part(source):
                deleted.add(name)
        else:  # perhaps its disk is not mounted
            run.result.failed[name] = f"{root} cannot be found; if it is gone for good, forget it"
    return deleted


def _was_deleted(root: Path, sources: Sources) -> bool:
    """Whether it is gone from a source around it, which is still there."""
    try:
        os.lstat(root)
    except OSError as error:
        is_inside = any(os.path.isdir(outer.root) for outer in sources.around(root))
        return isinstance(error, FileNotFoundError) and is_inside
    return False


def _relabel_failed(chosen: list[SyncedSource], sources: Sources, run: Run, held: set[str]) -> None:
    failed = (
        name
        for name in run.known.keys() - held
        if not run.result.failed.keys().isdisjoint([name, *folders_of(name)])
    )
    files = sources.group(failed if run.result.failed else ())
    for source in chosen:
        for name in files[source.name]:
            with suppress(InputError):  # the result names it already
                file = File(sources.path_of(name), name, source.options)
                if labels := sources.labeller(source)(file):
                    run.relabel(file, labels)
