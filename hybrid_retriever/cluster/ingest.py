"""Feeds all shards at once, and reads its source no faster than they commit."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np

from hybrid_retriever.backend import LocalBackend
from hybrid_retriever.cluster.layout import by_shard
from hybrid_retriever.cluster.link import Call, Link, ShardUnavailable, results
from hybrid_retriever.cluster.shard import Shard
from hybrid_retriever.documents import AddResult, Array
from hybrid_retriever.errors import PassagesRefused, StorageError
from hybrid_retriever.settings import Settings
from hybrid_retriever.store.records import Record, batches, checked_records
from hybrid_retriever.write import writing
from hybrid_retriever.write.embedding import FIRST_STEP
from hybrid_retriever.write.model_selection import ModelSelector, warn_overruled
from hybrid_retriever.write.replacement import Replacement

COPY_BATCH = 2048  # documents; nothing is embedded, so larger than an ingest's


def add(
    links: Sequence[Link],
    model: Any,
    selector: ModelSelector,
    items: Any,
    progress: writing.Progress | None,
    wait: bool,
    replacement: Replacement | None = None,
) -> AddResult:
    total, refused = AddResult(), dict[str, str]()
    rows = items.iter_rows() if hasattr(items, "iter_rows") else items  # a Ray Dataset

    def rounds() -> Iterator[list[Call[Any]]]:
        agreed = links[0].read(Shard.settings).result()
        stream = batches(checked_records(rows))
        stream = replacement.track(stream) if replacement else stream
        wanted, stream = selector.select(agreed, rows, stream)
        while records := list(chain(*islice(stream, len(links)))):
            agreed = _agreed_settings(links[0], agreed, wanted, model, records)
            groups = by_shard(records, len(links), lambda record: record.id)
            yield [
                links[n].write(Shard.add_batch, group, model, agreed, wait)
                for n, group in groups.items()
            ]

    def count(result: AddResult) -> None:
        nonlocal total
        total = AddResult(*map(sum, zip(total, result, strict=True)))
        refused.update(result.refused)
        if progress:
            progress(sum(result))

    try:
        _run_rounds(rounds(), count)
    except Exception as error:
        if not any(total):
            raise
        error.add_note(
            f"At least {sum(total):,} documents of this call are stored. Run it again for the "
            "rest: what is stored is not embedded again."
        )
        raise
    return total.with_details(refused=refused)


def catch_up(links: Sequence[Link], model: Any, progress: writing.Progress | None) -> int:
    """A step is one write on its shard, so that other writes get their turn in between."""
    total, refused = 0, dict[str, str]()
    waiting = deque((link, link.write(Shard.catch_up_step, model, FIRST_STEP)) for link in links)
    while waiting:
        link, call = waiting.popleft()
        count, size, named = call.result()
        refused |= named
        if size:
            waiting.append((link, link.write(Shard.catch_up_step, model, size)))
        total += count
        if progress and count:
            progress(count)
    if refused:
        raise PassagesRefused(refused)
    return total


def copy(
    sources: Sequence[Link], targets: Sequence[Link], progress: writing.Progress | None
) -> None:
    """Only ids pass through the driver: each target fetches its documents from the source."""

    def rounds() -> Iterator[list[Call[Any]]]:
        size = COPY_BATCH * len(targets)
        for source in sources:
            ids = source.write(Shard.local, LocalBackend.ids).result()
            for first in range(0, len(ids), size):
                some = map(bytes.decode, ids[first : first + size].tolist())
                groups = by_shard(some, len(targets), str)
                yield [targets[n].write(_copy_from, source, group) for n, group in groups.items()]

    before = results([source.write(Shard.generation) for source in sources])
    _run_rounds(rounds(), progress or (lambda count: None))
    if results([source.write(Shard.generation) for source in sources]) != before:
        raise StorageError(
            "the cluster changed while it was copied; pause writes, and reshard again"
        )
    agreed = sources[0].read(Shard.settings).result()
    results([target.write(Shard.adopt, agreed) for target in targets])


def _copy_from(target: Shard, source: Link, ids: Sequence[str]) -> int:
    """Runs on the target's node."""
    target.import_exported(source.write(Shard.export, ids).result())
    return len(ids)


def remove_others(links: Sequence[Link], replacement: Replacement, total: int) -> int:
    """Judged over all shards together, against the `total` that the filter held before."""
    given: list[list[Array]] = [[] for _ in links]
    for batch in replacement.given:
        for shard, ids in by_shard(batch.tolist(), len(links), bytes.decode).items():
            given[shard].append(np.array(ids))
    filter = replacement.filter
    counting = [link.write(Shard.count_not_given, filter, given[link.number]) for link in links]
    missing = sum(results(counting))  # may include what an earlier attempt stored
    replacement.check_removal(missing, max(total, missing))
    deleting = [link.write(Shard.delete_not_given, filter, given[link.number]) for link in links]
    return sum(results(deleting))


def _run_rounds(rounds: Iterable[list[Call[Any]]], done: Callable[[Any], object]) -> None:
    """A round has a batch for each shard. While one is at work, the next is read and queued."""
    waiting: deque[Call[Any]] = deque()
    try:
        for calls in rounds:
            waiting += calls
            while len(waiting) > len(calls):
                done(waiting.popleft().result())
        while waiting:
            done(waiting.popleft().result())
    except Exception as error:
        if not isinstance(error, ShardUnavailable):
            _wait_for_rest(waiting, done)
        raise
    finally:
        for call in waiting:
            call.cancel()


def _wait_for_rest(waiting: deque[Call[Any]], done: Callable[[Any], object]) -> None:
    """After an error, let the batches that are under way land before the caller goes on."""
    while waiting:
        try:
            done(waiting.popleft().result())
        except ShardUnavailable:  # each of the rest might be waited for as long
            return
        except Exception:  # the first error is the one to report
            continue


def _agreed_settings(
    first: Link, agreed: Settings, wanted: Settings, model: Any, records: Sequence[Record]
) -> Settings:
    """Fix the recipe and the vector space for the whole cluster, before any shard needs them."""
    recipe, space = agreed.recipe, agreed.space
    own = next((len(record.vector()) for record in records if record.embedding), None)
    is_model_known = space.dimension if recipe.custom_model else space.probe
    with_model = bool(recipe.model and not is_model_known and not all(r.embedding for r in records))
    if agreed.choice.undecided or with_model or (own and not space.dimension):
        agreed = first.write(Shard.decide, wanted, own, model, with_model).result()
        if agreed.recipe not in (recipe, wanted.recipe):
            warn_overruled()
    return agreed
