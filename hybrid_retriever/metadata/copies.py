"""Hits of one document share its metadata, until they are handed out."""

from collections.abc import Callable, Iterable
from typing import Any

from hybrid_retriever.documents import Hit


def unshare_metadata(hits: Iterable[Hit]) -> None:
    """After this, changing a list of one hit changes no other's."""
    first: dict[str, Hit] = {}
    copiers: dict[str, Callable[[], Any]] = {}
    for hit in hits:
        if first.setdefault(hit.id, hit) is not hit:
            if hit.id not in copiers:
                copiers[hit.id] = _copier(hit.metadata)
            hit.metadata = copiers[hit.id]()


def _copier(value: list[Any] | dict[str, Any]) -> Callable[[], Any]:
    """Unlike `deepcopy`, it looks through a long access list once, and not for each copy."""
    items = value.items() if isinstance(value, dict) else enumerate(value)
    nested = [(key, _copier(item)) for key, item in items if isinstance(item, list | dict)]

    def copy() -> Any:
        result: Any = value.copy()
        for key, copy_item in nested:
            result[key] = copy_item()
        return result

    return copy
