"""Metadata leaves a document only when the user names that change: not by a move or a copy.

Any key may be an access list. Without it, a document passes a filter that names what to deny.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from posixpath import dirname
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from hybrid_retriever.documents import Document
from hybrid_retriever.metadata.keys import root_key
from hybrid_retriever.origin import folders_of
from hybrid_retriever.parallel import cached_property
from hybrid_retriever.readers.formats import documents_in
from hybrid_retriever.store.schema import Label, fingerprints, value_hash
from hybrid_retriever.store.sync_state import Fingerprints, SyncState
from hybrid_retriever.sync.changes import ChangedFile
from hybrid_retriever.sync.sources import Sources

OPENING = 5000  # characters by which an edited file is recognised


class MetadataLoss(NamedTuple):
    former_file: str
    keys: list[str]

    def __str__(self) -> str:
        return (
            f"a sync would drop its {', '.join(map(repr, self.keys)):.200}, since it seems to be "
            f"the text that had this metadata in {self.former_file}; sync this file by name (or "
            f"its folder, if that is new), with that metadata to keep it, or with metadata={{}} "
            "(--metadata none) to forget it"
        )


Losses: TypeAlias = dict[str, MetadataLoss]  # by file


@dataclass
class AccessCheck:
    _get: Callable[[str], Document | None]
    _state: SyncState
    _sources: Sources
    _cleared: Collection[str]  # the sources to which this sync gives {} as their metadata

    def suspects(self, changed: Sequence[ChangedFile]) -> list[ChangedFile]:
        """Those whose place lacks metadata that another place has. Only they are read twice."""
        places = {_place(each): each for each in changed}
        givers = self._state.givers().union(*(pairs for _, pairs in places))
        lacking = {
            place
            for place, each in places.items()
            if not all(self._may_replace(each, key, giver) for key, giver in givers)
        }
        return [each for each in changed if _place(each) in lacking]

    def losses(self, suspects: list[ChangedFile], known: Collection[str], gone: set[str]) -> Losses:
        """`known` are the files of the last sync, and `gone` those that are missing."""
        losses = {each.name: loss for each in suspects if (loss := self._recognised(each))}
        # A file that was edited as it moved is told by its folder, name, words or absence.
        new = [each for each in suspects if each.name not in known]
        copied = _copied_folders([each.name for each in new], known, losses)
        current = {each.file: each for each in self._history if each.is_current and each.labels}
        departed = {name for name in current.keys() & gone if not self._has_moved(current[name])}
        departed -= {loss.former_file for loss in losses.values()}
        by_name = {name.rpartition("/")[2]: name for name in departed}
        by_source = self._sources.group(current).values()
        emptied = [files[0] for files in by_source if departed.issuperset(files)]
        latest = {each.file: each for each in self._history if each.labels} | current
        stored = self._state.ids(departed if new else ()).items()
        by_words = {pair: name for name, ids in stored for pair in _word_pairs(self._get(ids[0]))}
        for each in new:
            near = [*map(copied.get, folders_of(each.name)), by_name.get(each.file.path.name)]
            near += _most_alike(each, by_words) if by_words else ()
            formers = (latest[name] for name in (*near, *emptied) if name in latest)
            for loss in self._losses(each, formers, each.file.labels):
                losses.setdefault(each.name, loss)
        return losses

    @cached_property
    def _history(self) -> list[Fingerprints]:
        return list(self._state.fingerprints())

    @cached_property
    def _index(self) -> tuple[Any, Any]:
        """All hashes in order, and for each its place in `_history`."""
        arrays = [each.hashes for each in self._history]
        hashes = np.concatenate([np.empty(0, "<u8"), *arrays])
        order = hashes.argsort()
        return hashes[order], np.repeat(np.arange(len(arrays)), list(map(len, arrays)))[order]

    def _holders(self, fingerprint: int) -> list[Fingerprints]:
        hashes, owners = self._index
        wanted = np.uint64(fingerprint)
        found = owners[hashes.searchsorted(wanted) : hashes.searchsorted(wanted, "right")]
        return [self._history[number] for number in set(found.tolist())]

    def _has_moved(self, gone: Fingerprints) -> bool:
        holders = chain.from_iterable(map(self._holders, gone.hashes.tolist()))
        return any(each.is_current and each is not gone for each in holders)

    def _recognised(self, changed: ChangedFile) -> MetadataLoss | None:
        """Whether the index knows its documents with more metadata.

        If those are a few records of a file that the index has, only they are refused.
        """
        losses, count = {}, 0
        for document in documents_in(changed.file):
            count += 1
            for holders in map(self._holders, fingerprints(document, changed.name)):
                current = [each for each in holders if each.is_current]
                lost = self._losses(changed, current or holders, document.metadata)
                if lost and len(lost) >= len(current):  # or else a file has it so already
                    losses[document.id] = lost[0]
        for id, loss in losses.items():
            if not changed.before.columns or 2 * len(losses) >= count:
                return loss
            changed.refused_ids.add(id)
            changed.refusal = changed.refusal or f"record {id!r:.80}: {loss}"
        return None

    def _losses(
        self, changed: ChangedFile, formers: Iterable[Fingerprints], metadata: Mapping[str, Any]
    ) -> list[MetadataLoss]:
        def is_lost(key: str, had: Label) -> bool:
            is_kept = key in metadata and had.value in (None, value_hash(metadata[key]))
            return not (is_kept or self._may_replace(changed, key, had.source))

        lost = ((file, [key for key in had if is_lost(key, had[key])]) for file, had, *_ in formers)
        return sorted(MetadataLoss(file, keys) for file, keys in lost if keys)

    def _may_replace(self, changed: ChangedFile, key: str, giver: str) -> bool:
        """Whether the user named this key for the file's place.

        An outer source's value is only a default, which does not replace that of one inside it.
        """
        named = {root_key(own): label.source for own, label in changed.labels.items()}
        source = named.get(root_key(key), changed.source if changed.source in self._cleared else "")
        return bool(source) and not self._sources.encloses(source, giver)


def _place(changed: ChangedFile) -> tuple[str, frozenset[tuple[str, str]]]:
    """Its source, and each key that it is given with the source that gives it."""
    return changed.source, frozenset((key, label.source) for key, label in changed.labels.items())


def _word_pairs(document: Document | None) -> set[int]:
    return set(map(hash, pairwise(document.text[:OPENING].split()))) if document else set()


def _most_alike(changed: ChangedFile, by_words: dict[int, str]) -> list[str]:
    """The file, if any, that has most of the word pairs with which this one opens."""
    pairs = _word_pairs(next(documents_in(changed.file), None))
    shared = Counter(filter(None, map(by_words.get, pairs)))
    return [name for name, count in shared.items() if 2 * count > len(pairs)]


def _copied_folders(new: list[str], known: Collection[str], losses: Losses) -> dict[str, str]:
    """New folders, each with a former file. Half of either one's folder must be recognised."""
    old = {folder for name in known for folder in folders_of(name)}
    files = Counter(folder for name in new for folder in folders_of(name) if folder not in old)
    found = [(folder, losses[name].former_file) for name in losses for folder in folders_of(name)]
    recognised = Counter(folder for folder, _ in found)
    copied = {folder: file for folder, file in found if 2 * recognised[folder] >= files[folder]}
    moves = {(dirname(name), loss.former_file) for name, loss in losses.items()}
    had = Counter(map(dirname, known))
    moved = Counter((folder, dirname(file)) for folder, file in moves)
    for folder, file in moves:
        if 2 * moved[folder, dirname(file)] >= had[dirname(file)] > 0:
            copied[folder] = file
    return {folder: file for folder, file in copied.items() if files[folder]}
