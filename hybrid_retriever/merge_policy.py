"""When immutable parts of an index merge."""

from collections.abc import Sequence

LARGEST_PART = 1 << 17  # passages: bounds a merge's memory, and keeps BM25's scratch in cache
SMALL_PART = 1 << 11


def parts_to_merge(sizes: Sequence[int], most: int = LARGEST_PART) -> int:
    """How many of the last parts should become one, of at most `most` passages; 0 if none.

    A part joins the smaller ones behind it once they match its size, so a passage is rewritten a
    logarithmic number of times. Small parts join sooner: they are cheap to rewrite, and each
    costs a search as much overhead as a large one.
    """
    chosen = behind = 0
    for count, size in enumerate(reversed(sizes), 1):
        if behind + size > most:
            break
        if count > 1 and size <= behind * (6 if size < SMALL_PART else 1):
            chosen = count
        behind += size
    return chosen
