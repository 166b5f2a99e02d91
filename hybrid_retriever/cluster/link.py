"""Calls to a shard's actor. One that cannot be reached is waited for, and then named."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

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
from hybrid_retriever.cluster.owner import OwnedElsewhere, OwnerActor
from hybrid_retriever.errors import HybridRetrieverError, InputError, StorageError
from hybrid_retriever.text.analyzers import AnalyzerLike

NAMESPACE = "hybrid-retriever"
PAUSE = 0.1  # seconds between attempts
ASK_AFTER = 2  # seconds of silence from a write


class ShardAway(StorageError):
    """A shard was waited for in vain."""


def check_connected() -> None:
    """Any call to Ray would otherwise start a cluster, with a dashboard and open ports."""
    if not ray.is_initialized():
        raise InputError("this program is not connected to a Ray cluster; call ray.init() first")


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
        owner = OwnerActor.options(**{**self.options, **name})
        self.handles.append(owner.remote(folder, self.analyzer, self.cores))

    def stop(self) -> None:
        if ray.is_initialized():
            ray.kill(self.actor)

    def read(self, method: str, *arguments: Any) -> "Call":
        return Call(self, "read", (method, *arguments), {})

    def write(self, method: str, *arguments: Any, **options: Any) -> "Call":
        """Writes run one at a time. Each must be safe to repeat."""
        return Call(self, "write", (method, *arguments), options)


class Call:
    """Sent at once, so that calls to several shards overlap."""

    def __init__(
        self, link: Link, kind: str, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> None:
        self._link, self._kind, self._arguments, self._options = link, kind, arguments, options
        self._send()

    def result(self) -> Any:
        link, failure = self._link, None
        # A write may take any time, so its clock starts when it first fails.
        deadline = time.monotonic() + link.timeout if self._kind == "read" else None
        while True:
            try:
                return self._answer(deadline)
            except GetTimeoutError:
                break
            except RayTaskError:  # the user's own code raised it, whatever else it is
                raise
            except (RayActorError, ObjectLostError, OwnedElsewhere) as error:
                failure = error
            if isinstance(failure, RayActorError) and failure.actor_init_failed:
                raise StorageError(f"{link} cannot start on its node: {failure}") from None
            deadline = deadline or time.monotonic() + link.timeout
            if time.monotonic() + PAUSE >= deadline:
                break
            time.sleep(PAUSE)
            # Ray restarts a crashed actor, but not one whose creator has closed or exited.
            if isinstance(failure, ActorDiedError) and link.handles:
                link.attach()
            self._send()
        self.cancel()
        cause = "look in `ray status` for a lost node or too few resources, or raise timeout="
        if isinstance(failure, OwnedElsewhere):
            cause = str(failure)
        raise ShardAway(f"{link} has been away for {link.timeout:g} s; {cause}") from failure

    def cancel(self) -> None:
        """So that it does not run long after, when its shard is back."""
        if ray.is_initialized():
            ray.cancel(self._reference)

    def _send(self) -> None:
        check_connected()
        method = getattr(self._link.actor, self._kind)
        self._reference = method.remote(*self._arguments, **self._options)

    def _answer(self, deadline: float | None) -> Any:
        if self._kind == "read" and deadline:
            answer = ray.get(self._reference, timeout=max(deadline - time.monotonic(), PAUSE))
        else:
            while not ray.wait([self._reference], timeout=ASK_AFTER)[0]:
                try:
                    self._link.read("settings").result()  # is it at work, or gone?
                except ShardAway:
                    self.cancel()
                    raise
            answer = ray.get(self._reference)
        if isinstance(answer, HybridRetrieverError):
            raise answer
        return answer


def results(calls: Sequence[Call]) -> list[Any]:
    try:
        return [call.result() for call in calls]
    except ShardAway:
        for call in calls:
            call.cancel()
        raise
