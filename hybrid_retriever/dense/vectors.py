"""Checks vectors and scales them to unit length, so that an inner product is a cosine."""

import math
from typing import Any

import numpy as np

from hybrid_retriever.documents import Array
from hybrid_retriever.errors import InputError


def unit_vectors(name: str, values: Any, dimension: int | None) -> Array:
    """`values`, one vector or rows of them, as float32 rows. Bad ones are refused by `name`."""
    try:
        vectors = np.array(values, copy=None, ndmin=2)
    except (TypeError, ValueError):
        vectors = np.array([[None]])
    if vectors.dtype.kind not in "fiu" or vectors.ndim != 2 or not vectors.shape[1]:
        raise InputError(f"{name} must be a non-empty list of numbers")
    if dimension and vectors.shape[1] != dimension:
        raise InputError(f"{name} has {vectors.shape[1]} dimensions; the index has {dimension}")
    lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64))
    listed = lengths.tolist()  # for one vector, quicker to check than an array
    if not math.isfinite(sum(listed)):
        raise InputError(f"{name} holds NaN or infinity")
    if 0 in listed:
        raise InputError(f"{name} is all zeros, so it has no direction")
    unit = np.empty(vectors.shape, np.float32)
    np.divide(vectors, lengths[:, None], out=unit, casting="same_kind")
    return unit


def unit_vector(name: str, values: Any, dimension: int | None) -> Array:
    vectors = unit_vectors(name, values, dimension)
    if len(vectors) != 1:
        raise InputError(f"{name} must be one vector, not {len(vectors)}")
    vector: Array = vectors[0]
    return vector
