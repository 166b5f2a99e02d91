"""A cluster's folder: an ordinary index for each shard, and a file that says how many."""

import dataclasses
import json
import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

from filelock import FileLock, Timeout
from xxhash import xxh3_64_intdigest

from hybrid_retriever import limits
from hybrid_retriever.errors import StorageError
from hybrid_retriever.settings import Recipe, Settings
from hybrid_retriever.store.files import Folder, flush_to_disk
from hybrid_retriever.store.store import Store

T = TypeVar("T")

FORMAT = 1  # covers the hash
MOST_SHARDS = 4096
FILE_NAME, DRAFT_NAME, LOCK_NAME = "cluster.json", "cluster.draft", "cluster.lock"


class ShardStore(Store):
    journal = "DELETE"  # WAL needs shared memory, which a network file system does not give


class Layout(NamedTuple):
    path: Path
    shards: int
    recipe: Recipe  # as it was created; the first shard has what it chose since
    id: str  # tells this cluster from an earlier one at the same path

    @classmethod
    def read(cls, path: Path) -> Self | None:
        file = path / FILE_NAME
        try:
            stored = json.loads(file.read_bytes())
            if stored["format"] > FORMAT:
                raise StorageError(f"{file} is of a newer format; upgrade hybrid-retriever")
            return cls(path, stored["shards"], Recipe(**stored["recipe"]), stored["id"])
        except FileNotFoundError:
            return None
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise StorageError(f"cannot read {file}: {error}") from error

    def folder(self, shard: int) -> Path:
        return self.path / f"shard-{shard:04}"

    def new_cancellation_marker(self, shard: int) -> Path:
        """The name of a file that, if it is made, cancels one write."""
        return self.folder(shard).with_suffix(f".{secrets.token_hex(12)}.cancelled")


def shard_of(id: str | bytes, shards: int) -> int:
    """The same in every process and on every platform, unlike `hash`."""
    return xxh3_64_intdigest(id.encode() if isinstance(id, str) else id) % shards


def by_shard(items: Iterable[T], shards: int, id: Callable[[T], str | bytes]) -> dict[int, list[T]]:
    groups: dict[int, list[T]] = {}
    for item in items:
        groups.setdefault(shard_of(id(item), shards), []).append(item)
    return groups


@contextmanager
def creating(
    path: Path, shards: int, settings: Settings, timeout: float
) -> Iterator[Layout | None]:
    """Empty shards, which become a cluster when the block ends. None if there is one already."""
    shards = limits.whole_number("shards", shards, most=MOST_SHARDS)
    if Layout.read(path):
        yield None
        return
    try:
        path.mkdir(parents=True, exist_ok=True)
        _unfinished_shards(path)  # before the lock leaves a file in a folder that is not ours
        with FileLock(path / LOCK_NAME, timeout):
            if Layout.read(path):
                yield None
                return
            yield _create_shards(path, shards, settings, timeout)
            (path / DRAFT_NAME).rename(path / FILE_NAME)
            Folder(path).sync()
    except Timeout:
        raise StorageError(f"another program is still building {path}; try again later") from None
    except OSError as error:
        raise StorageError(f"cannot use {path}: {error.strerror or error}") from error


def _create_shards(path: Path, shards: int, settings: Settings, timeout: float) -> Layout:
    for name in _unfinished_shards(path):
        shutil.rmtree(path / name) if (path / name).is_dir() else (path / name).unlink()
    layout = Layout(path, shards, settings.recipe, secrets.token_hex(8))
    recipe = dataclasses.asdict(layout.recipe)
    with (path / DRAFT_NAME).open("w") as draft:
        json.dump({"format": FORMAT, "shards": shards, "recipe": recipe, "id": layout.id}, draft)
        draft.flush()
        flush_to_disk(draft.fileno())
    for shard in range(shards):
        with closing(ShardStore(layout.folder(shard), None, timeout)) as store:
            store.create(settings)
    return layout


def _unfinished_shards(path: Path) -> list[str]:
    """The shards of a creation that never finished. Without its draft, they may hold real data."""
    names = set(os.listdir(path)) - {LOCK_NAME, "lost+found"}
    if FILE_NAME in names:  # another program has just finished
        return []
    shards = {name for name in names if name.startswith("shard-") and DRAFT_NAME in names}
    if others := names - shards - {DRAFT_NAME}:
        raise StorageError(
            f"{path} holds {min(others)!r} but no {FILE_NAME}, so it is not a cluster; "
            "for a new one, choose an empty folder"
        )
    return sorted(shards)
