"""Cosine search over a fixed set of unit vectors, in FAISS."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import faiss
import numpy as np

from hybrid_retriever.documents import Array, RankedList
from hybrid_retriever.jit import unchecked_kernel
from hybrid_retriever.parallel import cached_property, run_in_background

COMPRESS_FROM = 8_192  # vectors; an exact scan of more would push the encoder out of the cache
LEAST_DIMENSION = 128  # two bits a dimension cannot tell shorter vectors apart
TRAINING_VECTORS = 4_096
EXACT_UP_TO = 2_000  # allowed rows; scoring these costs about as much as a compressed scan
SKETCH_FROM = 1_000  # rows
SCANS_UNSKETCHED = 10
THREADS_FROM = 50_000  # compressed vectors, whose scan takes longer than waking a thread
MISPLACED = 0.2  # of a shortlist's best, beyond which it is made longer; 0.04 is usual
ROUNDING = 1e-4  # more than float32 can lose over a product of unit vectors
NO_CODES = np.empty(0, np.uint8)


class Vectors(NamedTuple):
    """Vectors and, if there are many, their 4-bit product codes in FAISS's fast-scan layout."""

    vectors: Array
    centroids: Array = NO_CODES
    packed: Array = NO_CODES

    @classmethod
    def build(cls, vectors: Array) -> "Vectors":
        size, dimension = vectors.shape
        if size < COMPRESS_FROM or dimension < LEAST_DIMENSION:
            return cls(vectors)
        index = _empty_index(dimension)
        with _one_thread():
            index.train(_pad_to_even(vectors[:: size // TRAINING_VECTORS][:TRAINING_VECTORS]))
            for first in range(0, size, 16_384):
                index.add(_pad_to_even(vectors[first : first + 16_384]))
        centroids = faiss.vector_to_array(index.pq.centroids)
        return cls(vectors, centroids, faiss.AlignedTable_to_array(index.codes))


class Sketch:
    """Vectors in 8 bits, with a bound on the error: a quarter as much to scan, and still exact."""

    def __init__(self, vectors: Array) -> None:
        # What all vectors share changes no order, and would take up most of the 8 bits.
        centred = vectors - vectors.mean(axis=0)
        self._scales = np.abs(centred).max(axis=1) / 127 + np.float32(1e-12)
        self._codes = np.rint(centred / self._scales[:, None]).astype(np.int8)
        errors = np.linalg.norm(centred - self._codes * self._scales[:, None], axis=1)
        self._errors = errors + np.float32(ROUNDING)

    def candidates(self, query: Array, rows: Array, k: int) -> Array:
        """Those of `rows` that may be among their best `k`, or tie with the last."""
        least, most = _bounds(self._codes, self._scales, self._errors, query, rows)
        candidates: Array = rows[most >= np.partition(least, -k)[-k]]
        return candidates


@partial(unchecked_kernel, fastmath=True)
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


class Scanner:
    """`verify` is told which rows of the vectors are about to be read."""

    def __init__(self, data: Vectors, verify: Callable[[Array], None] = lambda rows: None) -> None:
        self._verify = verify
        self.vectors = data.vectors
        self.size, self.dimension = data.vectors.shape
        self.is_compressed = len(data.packed) > 0
        self._data = data
        self._scans = 0

    def scores(self, query: Array, rows: Array) -> Array:
        """Exact cosines. Each is computed by itself, so it never depends on the other rows."""
        scores = np.empty(len(rows), np.float32)
        if len(rows):
            self._verify(rows)
            pointers = map(faiss.swig_ptr, (scores, query, self.vectors, rows))
            faiss.fvec_inner_products_by_idx(*pointers, self.dimension, 1, len(rows))
        return scores

    def candidates(self, query: Array, allowed: Array | None, k: int) -> Array:
        """The allowed rows that an exact search for the best `k` has to score."""
        rows = np.arange(self.size) if allowed is None else np.flatnonzero(allowed)
        if self.size >= COMPRESS_FROM or len(rows) < max(SKETCH_FROM, 4 * k):
            return rows
        self._scans += 1  # a sketch costs some twenty scans, which a one-off search must not pay
        return self._sketch.candidates(query, rows, k) if self._scans > SCANS_UNSKETCHED else rows

    @cached_property
    def _sketch(self) -> Sketch:
        self._verify(np.arange(self.size))
        return Sketch(self.vectors)

    def shortlist(self, padded: Array, allowed: Array | None, size: int) -> tuple[Array, Array]:
        """Approximate distances, and rows."""
        parameters = None
        if allowed is not None:
            # The selector goes to the bare index: FAISS's own refining wrapper ignores it.
            bitmap = np.packbits(allowed, bitorder="little")
            selector = faiss.IDSelectorBitmap(len(bitmap), faiss.swig_ptr(bitmap))
            parameters = faiss.SearchParameters(sel=selector)
        distances, rows = self._index.search(padded, size, params=parameters)
        end = size if rows[0, -1] >= 0 else rows.argmin()  # FAISS pads with row -1
        return distances[0, :end], rows[0, :end]

    @cached_property
    def _index(self) -> Any:
        index = _empty_index(self.dimension)
        faiss.copy_array_to_vector(self._data.centroids, index.pq.centroids)
        faiss.copy_array_to_AlignedTable(self._data.packed, index.codes)
        index.is_trained = True
        index.ntotal, index.ntotal2 = self.size, -(-self.size // index.bbs) * index.bbs
        return index


def nearest(
    scanners: Sequence[Scanner],
    masks: Sequence[Array | None],
    first_ids: Iterable[int],
    query: Array,
    k: int,
) -> RankedList:
    """The best `k` allowed rows of all scanners, and any that tie with the last."""
    if not scanners:
        return RankedList(np.empty(0, np.int64), np.empty(0, np.float32))
    size = 3 * k + 100  # of the shortlist that is scored exactly
    with _one_thread():
        while True:
            shortlists = _shortlists(scanners, masks, query, size)
            rows = [
                shortlists[n][1] if n in shortlists else scanner.candidates(query, masks[n], k)
                for n, scanner in enumerate(scanners)
            ]
            scores = [each.scores(query, own) for each, own in zip(scanners, rows, strict=True)]
            if not shortlists or _is_well_ordered(
                _joined([distances for distances, _ in shortlists.values()]),
                _joined([scores[n] for n in shortlists]),
            ):
                break
            size *= 4
    ids = _joined([own + first for own, first in zip(rows, first_ids, strict=False)])
    return _best(ids, _joined(scores), k)


def _best(ids: Array, scores: Array, k: int) -> RankedList:
    if len(scores) > k:
        [near] = (scores >= np.partition(scores, -k)[-k]).nonzero()
        ids, scores = ids[near], scores[near]
    order = np.lexsort((ids, -scores))
    return RankedList(ids[order], scores[order])


def _shortlists(
    scanners: Sequence[Scanner], masks: Sequence[Array | None], query: Array, size: int
) -> dict[int, tuple[Array, Array]]:
    """By number, for the scanners with many allowed rows: distances by the codes, and rows."""
    compressed = [
        number
        for number, (scanner, mask) in enumerate(zip(scanners, masks, strict=True))
        if scanner.is_compressed
        and (scanner.size if mask is None else np.count_nonzero(mask)) > max(EXACT_UP_TO, 4 * size)
    ]

    def scan(number: int) -> tuple[Array, Array]:
        return scanners[number].shortlist(_pad_to_even(query[None]), masks[number], size)

    is_long = sum(scanners[number].size for number in compressed) >= THREADS_FROM
    others = {
        n: run_in_background(_one_thread()(partial(scan, n))) for n in compressed[:0:-1] if is_long
    }
    found = {n: others[n]() if n in others else scan(n) for n in compressed}
    if len(found) <= 2:
        return found
    # Each scanner has its own codebook and error, so the common cut is a generous one.
    cut = np.sort(np.concatenate([distances for distances, _ in found.values()]))[2 * size - 1]
    return {n: (each[each <= cut], rows[each <= cut]) for n, (each, rows) in found.items()}


def _is_well_ordered(distances: Array, scores: Array) -> bool:
    """Whether the codes could order the shortlist. Among near copies they cannot.

    By chance, half of the best quarter would lie in the half that the codes put last.
    """
    quarter = len(scores) // 4
    last_half = scores[distances.argsort(kind="stable")[2 * quarter :]]
    threshold = np.partition(scores, -quarter)[-quarter]
    return bool(np.count_nonzero(last_half > threshold) <= MISPLACED * quarter)


def _joined(arrays: list[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _empty_index(dimension: int) -> Any:
    # Distance ranks unit vectors as cosine does, and ignores the offset that all of them share.
    even = dimension + dimension % 2
    index = faiss.IndexPQFastScan(even, even // 2, 4, faiss.METRIC_L2)
    index.pq.cp.niter = 10
    return index


def _pad_to_even(vectors: Array) -> Array:
    return np.pad(vectors, ((0, 0), (0, 1))) if vectors.shape[1] % 2 else vectors


@contextmanager
def _one_thread() -> Iterator[None]:
    """OpenMP's threads hang a forked child. The setting is this thread's, and is put back."""
    before = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(1)
    try:
        yield
    finally:
        faiss.omp_set_num_threads(before)
