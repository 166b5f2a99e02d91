"""Calls to a shard's actor. One that cannot be reached is waited for, and then named."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import ray
from ray.exceptions import (
    ActorDiedError,
    GetTimeoutError,
    ObjectLostError,
    RayActorError,
    RayTaskError,
)
from xxhash import xxh3_64_hexdigest

from hybrid_retriever.cluster.layout import Layout
from hybrid_retriever.cluster.shard import RemoteShard, Shard, ShardLocked
from hybrid_retriever.errors import HybridRetrieverError, InputError, StorageError
from hybrid_retriever.text.analyzers import AnalyzerLike

R = TypeVar("R")

NAMESPACE = "hybrid-retriever"
RETRY_PAUSE = 0.1  # seconds between attempts
PING_INTERVAL = 2  # seconds between checks that a shard is alive, while a write runs


class ShardUnavailable(StorageError):
    """A shard did not answer within the timeout."""


def check_connected() -> None:
    """Any call to Ray would otherwise start a cluster, with a dashboard and open ports."""
    if not ray.is_initialized():
        raise InputError("this program is not connected to a Ray cluster; call ray.init() first")


def placement(layout: Layout, chosen: Mapping[str, Any]) -> tuple[dict[str, Any], int]:
    """Ray's options for each actor, and how many cores it uses if it reserves none.

    Reserved CPUs would starve the Ray Dataset that feeds an ingest. Memory is reserved, as Ray
    spreads only actors that ask for something.
    """
    options: dict[str, Any] = {"num_cpus": 0, "memory": 256 << 20, "scheduling_strategy": "SPREAD"}
    gpus = int(ray.available_resources().get("GPU", 0))
    if gpus and layout.recipe.model and not layout.recipe.custom_model:
        # An actor cannot straddle two GPUs, and Ray counts in ten-thousandths.
        options["num_gpus"] = 10_000 // math.ceil(layout.shards / gpus) / 10_000
    cores = math.ceil(ray.cluster_resources().get("CPU", 1) / layout.shards)
    return {**options, **chosen}, cores


@dataclass
class Link:
    layout: Layout
    number: int
    analyzer: AnalyzerLike | None
    options: Mapping[str, Any]
    cores: int
    timeout: float
    # All are kept: the actor lives only as long as the one handle that came with its creation.
    handles: list[Any] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.attach()

    def __str__(self) -> str:
        return f"shard {self.number} of {self.layout.path}"

    @property
    def actor(self) -> Any:
        if not self.handles:
            raise StorageError("the retriever is closed")
        return self.handles[-1]

    def attach(self) -> None:
        """Find the shard's actor by name, or start it. All drivers of a path share one."""
        check_connected()
        cluster = xxh3_64_hexdigest(self.layout.id.encode() + bytes(self.layout.path))
        name = {"name": f"{cluster}-{self.number}", "namespace": NAMESPACE, "get_if_exists": True}
        folder = self.layout.folder(self.number)
        actor = RemoteShard.options(**{**self.options, **name})
        self.handles.append(actor.remote(folder, self.analyzer, self.cores))

    def stop(self) -> None:
        if ray.is_initialized():
            ray.kill(self.actor)

    def read(self, function: Callable[..., R], *arguments: Any) -> "Call[R]":
        """Run `function(shard, *arguments)` on the shard's node."""
        return Call(self, False, function, arguments)

    def write(self, function: Callable[..., R], *arguments: Any) -> "Call[R]":
        """Like `read`, but writes run one at a time. Each must be safe to repeat."""
        return Call(self, True, function, arguments)


class Call(Generic[R]):
    """Sent at once, so that calls to several shards overlap."""

    def __init__(
        self, link: Link, is_write: bool, function: Callable[..., R], arguments: tuple[Any, ...]
    ) -> None:
        self._link, self._function, self._arguments = link, function, arguments
        self._marker = link.layout.new_cancellation_marker(link.number) if is_write else None
        self._send()

    def result(self) -> R:
        link, failure = self._link, None
        # A write may take any time, so its clock starts when it first fails.
        deadline = None if self._marker else time.monotonic() + link.timeout
        while True:
            try:
                answer = self._answer(deadline)
                if failure:  # an earlier copy may still be on its way
                    self.cancel()
                return answer
            except GetTimeoutError:
                break
            except RayTaskError:  # the user's own code raised it, whatever else it is
                raise
            except (RayActorError, ObjectLostError, ShardLocked) as error:
                failure = error
            if isinstance(failure, RayActorError) and failure.actor_init_failed:
                raise StorageError(f"{link} cannot start on its node: {failure}") from None
            deadline = deadline or time.monotonic() + link.timeout
            if time.monotonic() + RETRY_PAUSE >= deadline:
                break
            time.sleep(RETRY_PAUSE)
            # Ray restarts a crashed actor, but not one whose creator has closed or exited.
            if isinstance(failure, ActorDiedError) and link.handles:
                link.attach()
            self._send()
        self.cancel()
        cause = "look in `ray status` for a lost node or too few resources, or raise timeout="
        if isinstance(failure, ShardLocked):
            cause = str(failure)
        raise ShardUnavailable(f"{link} has been away for {link.timeout:g} s; {cause}") from failure

    def cancel(self) -> None:
        """A write that the network delayed must not run later, and undo a newer one.

        Ray's cancellation would arrive as late as the write, so a file tells the shard too.
        """
        if self._marker:
            with suppress(OSError):  # the caller is about to report the fault that matters
                self._marker.touch()
        if ray.is_initialized():
            ray.cancel(self._reference)

    def _send(self) -> None:
        check_connected()
        actor, function, arguments = self._link.actor, self._function, self._arguments
        if self._marker:
            self._reference = actor.write.remote(function, arguments, self._marker)
        else:
            self._reference = actor.read.remote(function, arguments)

    def _answer(self, deadline: float | None) -> R:
        answer: R
        if deadline and not self._marker:
            answer = ray.get(self._reference, timeout=max(deadline - time.monotonic(), RETRY_PAUSE))
        else:
            while not ray.wait([self._reference], timeout=PING_INTERVAL)[0]:
                try:
                    self._link.read(Shard.settings).result()  # is it at work, or gone?
                except ShardUnavailable:
                    self.cancel()
                    raise
            answer = ray.get(self._reference)
        if isinstance(answer, HybridRetrieverError):
            raise answer
        return answer


def results(calls: Sequence[Call[R]]) -> list[R]:
    try:
        return [call.result() for call in calls]
    except ShardUnavailable:
        for call in calls:
            call.cancel()
        raise
