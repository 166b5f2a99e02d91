"""`sync` and `forget`: which sources an index has, their names, and whose each file is."""

import logging
import os
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias, Unpack

from hybrid_retriever.errors import InputError
from hybrid_retriever.readers.files import ReadOptions, checked_options, folders_of
from hybrid_retriever.readers.folders import list_files, locate, readable_name
from hybrid_retriever.retriever import HybridRetriever
from hybrid_retriever.store.folder import os_errors
from hybrid_retriever.store.sources import Ledger, Source
from hybrid_retriever.sync.run import Progress, Run, SyncResult

log = logging.getLogger(__name__)

Paths: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_in_memory = threading.Lock()


def sync(
    retriever: HybridRetriever,
    sources: Paths | None = None,
    *,
    progress: Progress | None = None,
    **options: Unpack[ReadOptions],
) -> SyncResult:
    """Index what is new or changed in `sources`, and remove what is gone from them.

    With no `sources` it takes all that the index knows. A source remembers its `options`. A file
    that cannot be read keeps its documents, and is named in the result. `progress` is called with
    the bytes newly indexed and the bytes in all.
    """
    given = checked_options(options)
    roots = None if sources is None else _locate(sources, must_exist=True)
    with _ledger(retriever) as ledger:
        known = ledger.sources()
        roots = set(known) if roots is None else roots
        _enrol(roots, given, known)
        chosen = _within(known, roots)
        ledger.remember(chosen)

        run, recorded = Run(retriever, ledger, progress), _files_by_source(ledger, known)
        vanished = []
        for source in chosen:
            if os.path.exists(source.root):
                listing = list_files(source.root, source.name, source.options, known)
                run.compare(listing, source.options, recorded[source.name])
            elif _was_deleted(source, known):
                vanished.append(source)
                run.gone.update(recorded[source.name])
            else:  # perhaps its disk is not mounted
                run.result.failed[source.name] = (
                    f"{source.root} cannot be found; if it is gone for good, forget it"
                )
        run.execute()
        ledger.forget(vanished)
    return run.result


def forget(retriever: HybridRetriever, sources: Paths) -> int:
    """Remove sources, which need not exist any more. Returns how many documents they had."""
    roots = _locate(sources, must_exist=False)
    with _ledger(retriever) as ledger:
        known = ledger.sources()
        if unknown := roots - known.keys():
            listed = ", ".join(map(str, known)) or "none"
            raise InputError(f"{min(unknown)} is not a source of this index; it has {listed:.500}")
        chosen, recorded = _within(known, roots), _files_by_source(ledger, known)
        run = Run(retriever, ledger, None)
        run.gone.update(name for source in chosen for name in recorded[source.name])
        run.execute()
        ledger.forget(chosen)
    return run.result.removed


def _locate(sources: Paths, must_exist: bool) -> set[Path]:
    many = isinstance(sources, Iterable) and not isinstance(sources, str | bytes)
    listed: Iterable[Path] = sources if many else [sources]  # type: ignore[assignment,list-item]
    return {locate(source, must_exist=must_exist) for source in listed}


@contextmanager
def _ledger(retriever: HybridRetriever) -> Iterator[Ledger]:
    """Syncs take turns. Searches and other writes go on."""
    from filelock import FileLock, Timeout

    store = retriever._store
    store.check_writable()
    ledger = Ledger(store.catalogue)
    lock = FileLock(store.path / "sync.lock") if store.path else _in_memory
    with os_errors(store.path):
        try:
            lock.acquire(blocking=store.path is None)
        except Timeout:
            log.info("Waiting for another sync of %s", store.path)
            lock.acquire()
    try:
        ledger.create()
        yield ledger
    finally:
        lock.release()


def _enrol(roots: set[Path], options: ReadOptions, known: dict[Path, Source]) -> None:
    """Add the new ones to `known`, and give all of them `options`."""
    names = {source.name for source in known.values()}
    folders = {folder for name in names for folder in folders_of(name)}
    for root in sorted(roots):
        if root in known:
            source = known[root]
        elif outer := next((known[folder] for folder in root.parents if folder in known), None):
            # It takes over these files, under the names that they have.
            name = readable_name(f"{outer.name}/{root.relative_to(outer.root)}")
            source = Source(name, root, outer.options)
        else:
            source = Source(_free_name(root, names, folders), root, {})
        known[root] = source._replace(options=source.options | options)
        names.add(source.name)
        folders.update(folders_of(source.name))


def _free_name(root: Path, names: set[str], folders: set[str]) -> str:
    """The shortest end of the path that neither begins another name, nor begins with one."""
    for length in range(1, len(root.parts) + 1):
        name = readable_name(str(Path(*root.parts[-length:])))
        if name not in folders and names.isdisjoint([name, *folders_of(name)]):
            break
    if length > 1:
        log.info("%s is indexed as %s: another source has the shorter name", root, name)
    return name


def _within(known: dict[Path, Source], roots: set[Path]) -> list[Source]:
    return [source for root, source in known.items() if roots & {root, *root.parents}]


def _was_deleted(source: Source, known: dict[Path, Source]) -> bool:
    """Whether it is gone from a source around it, which is still there."""
    try:
        os.lstat(source.root)
    except OSError as error:
        around = (folder for folder in source.root.parents if folder in known)
        return isinstance(error, FileNotFoundError) and any(map(os.path.isdir, around))
    return False


def _files_by_source(ledger: Ledger, known: dict[Path, Source]) -> dict[str, dict[str, str | None]]:
    """The recorded stamps. Of the sources around a file, the innermost owns it."""
    names = {source.name for source in known.values()}
    files: dict[str, dict[str, str | None]] = defaultdict(dict)
    for name, stamp in ledger.stamps().items():
        owner = name
        while owner and owner not in names:
            owner = owner.rpartition("/")[0]
        files[owner][name] = stamp
    return files
