"""Vectors that came after their segment. The catalogue holds them until the last has come."""

import logging
from collections.abc import Iterable, Iterator

import numpy as np
from xxhash import xxh3_64_hexdigest

from hybrid_retriever.documents import Array

log = logging.getLogger(__name__)

SINCE = (
    "SELECT dimension, checksum, passages FROM late_vectors WHERE segment = ? AND generation > ?"
)


def late_type(dimension: int) -> np.dtype[np.void]:
    return np.dtype([("row", "<u4"), ("foreign", "?"), ("vector", "<f4", (dimension,))])


def pack(late: Array) -> tuple[int, str, bytes]:
    """The last three columns of the table."""
    dimension, content = late["vector"].shape[1], late.tobytes()
    return dimension, _checksum(dimension, content), content


def unpack(stored: Iterable[tuple[int, str, bytes]]) -> Iterator[Array]:
    for dimension, checksum, content in stored:
        if checksum == _checksum(dimension, content):
            yield np.frombuffer(content, late_type(dimension))
        else:  # the model can make them again
            log.warning("Some vectors are damaged, so their passages are pending again")


def _checksum(dimension: int, content: bytes) -> str:
    return xxh3_64_hexdigest(content, seed=dimension)
