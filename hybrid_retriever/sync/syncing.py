"""`sync` and `forget`."""

import logging
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias, Unpack

from hybrid_retriever.errors import InputError
from hybrid_retriever.origin import folders_of
from hybrid_retriever.readers.files import File, ReadOptions, checked_options
from hybrid_retriever.readers.folders import as_named, list_files, locate
from hybrid_retriever.retriever import HybridRetriever
from hybrid_retriever.store.folder import os_errors
from hybrid_retriever.sync.labels import Labeller, Metadata, checked_labels
from hybrid_retriever.sync.ledger import Ledger, SyncedSource
from hybrid_retriever.sync.roster import Roster, Stamps
from hybrid_retriever.sync.run import ByteProgress, Run, SyncResult

log = logging.getLogger(__name__)

Paths: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_in_memory = threading.Lock()


def sync(
    retriever: HybridRetriever,
    sources: Paths | None = None,
    *,
    metadata: Metadata | None = None,
    base_url: str | None = None,
    wait: bool = True,
    progress: ByteProgress | None = None,
    **options: Unpack[ReadOptions],
) -> SyncResult:
    """Index what is new or changed in `sources`, and remove what is gone from them.

    With no `sources` it takes all that the index knows. A source remembers its `options`. A file
    that cannot be read, or has become empty, keeps its documents, and is named in the result.

    Each document gets `metadata`: a mapping, which the source remembers, or a function of the
    file's path, which each later sync needs again. `base_url` is where the source is on the web.

    All text is committed first, and can be searched while it is embedded. `wait=False` leaves that
    to `catch_up`. `progress` is called with the bytes newly indexed and the bytes in all.
    """
    given, labels = checked_options(options), checked_labels(metadata, base_url)
    paths = None if sources is None else _paths(sources, must_exist=True)
    report = progress or (lambda done, total: None)
    embeds = wait and retriever.has_model  # then that takes nearly all the time
    with _ledger(retriever) as ledger:
        roster = Roster(ledger.sources())
        run = Run(retriever, ledger, (lambda done, total: report(0, total)) if embeds else report)
        names = set(roster.sources) if paths is None else _enrol(paths, roster, run.result)
        roster.add_options(names, given)
        labelled = _to_label(roster, labels) if paths is None else names
        roster.add_labels(labelled, labels)
        roots = (roster.sources[name].root for name in labelled)
        functions = dict.fromkeys(roots, metadata) if callable(metadata) else {}
        chosen = roster.within(names | {roster.owners[roster.sources[name].root] for name in names})
        ledger.remember(chosen)
        labellers = {source.name: Labeller(roster.layers(source), functions) for source in chosen}
        stamps = roster.stamps_by_source(ledger.stamps())
        vanished = _compare(chosen, roster, labellers, stamps, run)
        absent = (source for source in chosen if not os.path.exists(source.root))
        run.guard(filter(roster.restricts_a_part, absent), stamps)
        run.execute()
        for source in chosen if run.result.failed else ():
            failed = _failed_files(source, stamps[source.name], run.result)
            run.relabel(labellers[source.name].those_it_can_label(failed))
        ledger.forget(source for source in vanished if not roster.restricts_a_part(source))
    if wait:
        _embed(retriever, report, run.bytes_in_all if embeds else 0)
    return run.result


def forget(retriever: HybridRetriever, sources: Paths) -> int:
    """Remove sources, which need not exist any more. Returns how many documents they had.

    Of a file or folder inside a source, it removes the documents. The next sync reads whatever is
    still there, with the metadata that it had been given.
    """
    paths = _paths(sources, must_exist=False)
    with _ledger(retriever) as ledger:
        roster, run = Roster(ledger.sources()), Run(retriever, ledger, None)
        recorded, chosen = ledger.stamps(), []
        for path in paths:
            source = roster.find(path)
            name = source.name if source else roster.name_inside(locate(path))
            files = {file for file in recorded if name in (file, *folders_of(file))}
            if not (name and (source or files)):
                listed = ", ".join(map(str, roster.owners)) or "none"
                raise InputError(
                    f"{path} is not a source of this index, nor indexed as part of one; "
                    f"it has {listed:.500}"
                )
            run.gone |= files
            chosen += roster.within({name})
        by_source = roster.stamps_by_source(recorded)
        run.gone.update(file for source in chosen for file in by_source[source.name])
        run.execute()
        rest = Roster(source for source in roster.sources.values() if source not in chosen)
        ledger.forget(source for source in chosen if not rest.restricts_a_part(source))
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
def _ledger(retriever: HybridRetriever) -> Iterator[Ledger]:
    """Syncs take turns. Searches and other writes go on."""
    from filelock import FileLock, Timeout

    catalogue = retriever.catalogue(writable=True)
    ledger, folder = Ledger(catalogue), catalogue.path and catalogue.path.parent
    lock = FileLock(folder / "sync.lock") if folder else _in_memory
    with os_errors(folder):
        try:
            lock.acquire(blocking=folder is None)
        except Timeout:
            log.info("Waiting for another sync of %s", folder)
            lock.acquire()
    try:
        ledger.create()
        yield ledger
    finally:
        lock.release()


def _enrol(paths: set[Path], roster: Roster, result: SyncResult) -> set[str]:
    """The names of the sources to sync, of which some may be new."""
    names = set()
    # Outer ones first, and a folder before a link to it.
    for path in sorted(paths, key=lambda path: (locate(path), path != locate(path), path)):
        known = roster.find(path)
        source = roster.enrol(path)
        names.add(source.name)
        if not (known and known.path):
            _report_former_targets(source, roster, result)
    return names


def _report_former_targets(link: SyncedSource, roster: Roster, result: SyncResult) -> None:
    """Whether a link led to a source that was stored without its path, only the user knows."""
    for former in roster.former_targets(link):
        cure = f"if {link.path} used to lead there, forget {former.root}"
        if os.path.exists(former.root):
            result.notes[former.name] = [f"it is still a source; {cure}"]
        else:
            result.failed[former.name] = f"it cannot be found, and is still served; {cure}"


def _to_label(roster: Roster, labels: dict[str, str]) -> set[str]:
    """Of a sync that names no sources. It must not give one tenant's metadata to another."""
    sources = [
        source
        for source in roster.sources.values()
        if roster.restricts_a_part(source) or not roster.around(source.root)
    ]
    for field in labels:
        if len({getattr(source.labels, field) for source in sources}) > 1:
            raise InputError(f"the sources differ in their {field}; name those to give it to")
    return {source.name for source in sources}


def _failed_files(source: SyncedSource, names: Iterable[str], result: SyncResult) -> Iterator[File]:
    for name in names:
        if not result.failed.keys().isdisjoint([name, *folders_of(name)]):
            within = name.removeprefix(source.name).lstrip("/")
            yield File(source.root / within, name, source.options)


def _compare(
    sources: list[SyncedSource],
    roster: Roster,
    labellers: dict[str, Labeller],
    stamps: dict[str, Stamps],
    run: Run,
) -> list[SyncedSource]:
    """Tell `run` what has changed. Returns the sources that were deleted."""
    vanished = []
    empty: set[Path] = set()
    for source in sorted(sources, key=lambda source: source.root):
        labeller = labellers[source.name]
        if roster.owners[source.root] != source.name:
            run.gone.update(stamps[source.name])
        elif os.path.exists(source.root) and labeller.problem:
            run.result.failed[source.name] = labeller.problem
        elif os.path.exists(source.root):
            listing = list_files(source.root, source.name, source.options, roster.owners)
            run.compare(listing, labeller, stamps[source.name])
            empty.update(listing.empty.values())
        elif _was_deleted(source.root, roster) and empty.isdisjoint(source.root.parents):
            vanished.append(source)
            run.gone.update(stamps[source.name])
        else:  # perhaps its disk is not mounted
            run.result.failed[source.name] = (
                f"{source.root} cannot be found; if it is gone for good, forget it"
            )
    return vanished


def _was_deleted(root: Path, roster: Roster) -> bool:
    """Whether it is gone from a source around it, which is still there."""
    try:
        os.lstat(root)
    except OSError as error:
        around = (folder for folder in root.parents if folder in roster.owners)
        return isinstance(error, FileNotFoundError) and any(map(os.path.isdir, around))
    return False
