"""A large segment is mapped, not read. Whatever a search uses of it is verified first."""

import random

import numpy as np
import pytest
from test_faults import flip

from hybrid_retriever import Document, HybridRetriever
from hybrid_retriever.dense import scan
from hybrid_retriever.errors import StorageError
from hybrid_retriever.filters import columns
from hybrid_retriever.store import files, store

SIZE, DIMENSION = 600, 128
WORDS = [f"word{letter}" for letter in "abcdefghijklmnopqrst"]
VECTOR = np.random.default_rng(1).standard_normal(DIMENSION)
READS = [
    lambda r: r.search("worda wordb", 50, mode="sparse"),
    lambda r: r.search("wordc", 50, mode="sparse", filter={"tenant": "a"}),
    lambda r: r.search("wordd", 50, mode="sparse", phrases="wordd worde"),
    lambda r: r.search("", 3, mode="dense", embedding=VECTOR),
    lambda r: r.search("worde", 20, embedding=VECTOR, diversity=0.5, filter={"tenant": "b"}),
    lambda r: r.context("wordf", 900, mode="sparse", parent=True),
    lambda r: r.search("wrodb", mode="sparse", typos=True, filter={"tenant": "a"}),
    lambda r: r.explain("wordg wordh", "7", mode="sparse"),
    lambda r: [r.get(id) for id in ("10", "599")],
]


def documents():
    dice, rng = random.Random(0), np.random.default_rng(0)
    for number in range(SIZE):
        text, metadata = " ".join(dice.choices(WORDS, k=8)), {"tenant": dice.choice("ab")}
        if number % 10:
            yield Document(text, f"{number}", dice.choice(WORDS), metadata, rng.random(DIMENSION))
        else:
            yield Document(f"# é\n{text}\f{text}", f"{number}", metadata=metadata)


@pytest.fixture
def segment(tmp_path, monkeypatch):
    """The files and layouts of an index with all that a large one has, at a smaller scale."""
    monkeypatch.setattr(files, "READ_WHOLE_UP_TO", 0)
    monkeypatch.setattr(files, "BLOCK", 64)  # so that no array is verified along with another
    monkeypatch.setattr(scan, "COMPRESS_FROM", SIZE)
    monkeypatch.setattr(scan, "TRAINING_VECTORS", SIZE)
    monkeypatch.setattr(columns, "STORED_FROM", SIZE)
    monkeypatch.setattr(store, "INLINE_BYTES", 0)
    monkeypatch.setattr(scan, "EXACT_UP_TO", 0)
    with HybridRetriever(tmp_path, model=None) as retriever:
        retriever.add(documents())
        retriever.delete("3")
        [part] = retriever.local.store.snapshot().parts
    return [(tmp_path / file.name, file.layout) for file in part.files]


def outcomes(path):
    """Each read in an index opened for it, so that none has verified anything for another."""
    for read in READS:
        try:
            with HybridRetriever(path) as retriever:
                yield read(retriever)
        except StorageError as error:
            yield error


@pytest.mark.parametrize("number", [0, 1], ids=["segment", "documents"])
def test_a_flip_in_any_array_gives_the_right_result_or_an_error(tmp_path, segment, number):
    file, layout = segment[number]
    expected, dice, refused = list(outcomes(tmp_path)), random.Random(0), set()
    assert all(expected)
    empty = {name for name, (_, shape, _) in layout.items() if not np.prod(shape)}
    for name, (kind, shape, offset) in layout.items():
        size = int(np.prod(shape)) * np.dtype(kind).itemsize
        # One bit here and there, and then one in every block, which a read cannot miss.
        places = [[at] for at in dice.sample(range(size), min(size, 2))] + [range(0, size, 64)]
        for damage in places:
            bit = 1 << dice.randrange(8)
            for at in damage:
                flip(file, offset + at, bit)
            for found, right in zip(outcomes(tmp_path), expected, strict=True):
                if isinstance(found, StorageError):
                    assert file.name in str(found)
                    refused.add(name)
                else:
                    assert found == right, name
            for at in damage:
                flip(file, offset + at, bit)
    assert (
        refused >= layout.keys() - {"fingerprints", "fingerprint_order"} - empty
    )  # writes read those


def test_only_what_is_used_is_read(tmp_path, segment):
    with HybridRetriever(tmp_path) as retriever:
        assert retriever.search("worda", mode="sparse")
        [part] = retriever.local.store.snapshot().parts
        unread = set(part.segment.arrays.checksums.values())
        assert np.concatenate([each.is_verified for each in unread]).mean() < 0.2
