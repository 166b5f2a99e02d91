"""Vectors in 8 bits, with a bound on the error: a quarter as much to scan, and still exact."""

import functools

import numpy as np

from hybrid_retriever.documents import Array
from hybrid_retriever.jit import unchecked_kernel

ROUNDING = 1e-4  # more than float32 can lose over a product of unit vectors


class Sketch:
    def __init__(self, vectors: Array) -> None:
        # What all vectors share changes no order, and would take up most of the 8 bits.
        centred = vectors - vectors.mean(axis=0)
        self._scales = np.abs(centred).max(axis=1) / 127 + np.float32(1e-12)
        self._codes = np.rint(centred / self._scales[:, None]).astype(np.int8)
        errors = np.linalg.norm(centred - self._codes * self._scales[:, None], axis=1)
        self._errors = errors + np.float32(ROUNDING)

    def contenders(self, query: Array, rows: Array, k: int) -> Array:
        """Those of `rows` that may be among their best `k`, or tie with the last."""
        least, most = _bounds(self._codes, self._scales, self._errors, query, rows)
        contenders: Array = rows[most >= np.partition(least, -k)[-k]]
        return contenders


@functools.partial(unchecked_kernel, fastmath=True)
def _bounds(
    codes: Array, scales: Array, errors: Array, query: Array, rows: Array
) -> tuple[Array, Array]:
    """A unit query's product with an error is at most that error's length (Cauchy-Schwarz)."""
    least, most = np.empty(len(rows), np.float32), np.empty(len(rows), np.float32)
    for at, row in enumerate(rows):
        code, product = codes[row], np.float32(0)
        for i in range(len(query)):
            product += np.float32(code[i]) * query[i]
        least[at] = product * scales[row] - errors[row]
        most[at] = product * scales[row] + errors[row]
    return least, most
