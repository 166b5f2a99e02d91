"""Text first, vectors behind."""

import os
import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from conftest import WordEncoder

from hybrid_retriever import Document, HybridRetriever
from hybrid_retriever.dense import scan
from hybrid_retriever.errors import ModelError
from hybrid_retriever.store import files, segment
from hybrid_retriever.sync import sync
from hybrid_retriever.write import embedding

NOTES = [Document(f"note w{n} of kind{n % 7}", f"{n:03}", metadata={"n": n}) for n in range(60)]
STEP = 10


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    size = (STEP - 1) * (embedding.PASSAGE_OVERHEAD + 18)
    monkeypatch.setattr(embedding, "FIRST_STEP", size)
    monkeypatch.setattr(embedding, "LARGEST_STEP", size)


@pytest.fixture
def encoder():
    return WordEncoder()


@pytest.fixture
def retriever(tmp_path, encoder):
    retriever = HybridRetriever(tmp_path / "index", model=encoder)
    retriever.add(NOTES, wait=False)
    return retriever


def interrupt(*_):
    raise KeyboardInterrupt


def one_step(retriever):
    with pytest.raises(KeyboardInterrupt):
        retriever.catch_up(progress=interrupt)


def assert_is_like_a_build(retriever, documents, encoder=None):
    built = HybridRetriever(model=encoder or WordEncoder())
    built.add(documents)
    assert retriever.info()["pending"] == 0
    for mode in ("hybrid", "dense"):
        assert retriever.search("kind3 w17", 99, mode=mode) == built.search(
            "kind3 w17", 99, mode=mode
        )


def test_text_is_found_before_anything_is_embedded(retriever, encoder):
    assert retriever.search("w17")[0].id == "017"
    assert encoder.documents == []
    assert (retriever.info()["pending"], retriever.pending({"n": {"$lt": 5}})) == (60, 5)
    counts = []
    assert retriever.catch_up(progress=counts.append) == sum(counts) == len(encoder.documents) == 60
    assert len(counts) > 5 and retriever.catch_up() == 0
    assert_is_like_a_build(retriever, NOTES)


@pytest.mark.parametrize("read_whole_up_to", [0, files.READ_WHOLE_UP_TO])
def test_the_finished_segment_is_that_of_an_ordinary_build(tmp_path, monkeypatch, read_whole_up_to):
    monkeypatch.setattr(files, "READ_WHOLE_UP_TO", read_whole_up_to)
    monkeypatch.setattr(scan, "COMPRESS_FROM", 16)
    monkeypatch.setattr(scan, "TRAINING_VECTORS", 16)
    built, late = (
        HybridRetriever(tmp_path / name, model=WordEncoder(dimension=128)) for name in "ab"
    )
    built.add(NOTES)
    late.add(NOTES, wait=False)
    monkeypatch.delattr(segment, "keyword_fields")  # no text is analysed again
    late.catch_up()
    assert late.info()["compressed_segments"] == 1
    [first], [second] = ((tmp_path / name).glob("*.segment") for name in "ab")
    assert first.read_bytes() == second.read_bytes()
    with closing(sqlite3.connect(tmp_path / "b/catalogue.sqlite")) as catalogue:
        assert catalogue.execute("SELECT * FROM vectors").fetchall() == []
        assert catalogue.execute("PRAGMA freelist_count").fetchall() == [(0,)]


def test_a_killed_process_loses_only_its_last_step(retriever, encoder, tmp_path):
    program = f"""if True:
        import os, signal, sys
        sys.path.insert(0, {str(Path(__file__).parents[1])!r})
        from conftest import WordEncoder
        from hybrid_retriever import HybridRetriever
        from hybrid_retriever.write import embedding

        class Dying(WordEncoder):
            def encode_documents(self, texts):
                if len(self.documents) >= 3:
                    os.kill(os.getpid(), signal.SIGTERM)
                return super().encode_documents(texts)

        embedding.FIRST_STEP = embedding.LARGEST_STEP = 1
        HybridRetriever(sys.argv[1], model=Dying()).catch_up()
    """
    status = subprocess.run([sys.executable, "-c", program, tmp_path / "index"]).returncode
    assert abs(status) == signal.SIGTERM
    assert retriever.pending() == retriever.catch_up() == len(encoder.documents) == 57
    assert_is_like_a_build(retriever, NOTES)


def test_a_failing_encoder_keeps_what_it_finished(retriever, encoder, monkeypatch):
    one_step(retriever)
    with monkeypatch.context() as patch, pytest.raises(ModelError):
        patch.setattr(encoder, "encode_documents", lambda texts: [[np.nan] * 32] * len(texts))
        retriever.catch_up()
    assert retriever.catch_up() == 60 - STEP and len(encoder.documents) == 60


def test_one_huge_document_is_embedded_in_steps(encoder):
    book = Document(" ".join(f"Sentence w{n} is of kind{n % 7}." for n in range(3000)), "book")
    retriever = HybridRetriever(model=encoder)
    retriever.add(book, wait=False)
    passages = retriever.pending()
    one_step(retriever)
    assert 0 < passages - retriever.pending() <= STEP
    retriever.catch_up()
    assert len(encoder.documents) == passages
    assert_is_like_a_build(retriever, [book])


def test_others_write_while_a_step_is_embedded(retriever, encoder, tmp_path):
    other = HybridRetriever(tmp_path / "index", model=WordEncoder(), timeout=0)
    revised, embed = Document("revised w17", "001"), encoder.encode_documents

    def write_and_embed(texts):
        if not encoder.documents:
            other.delete("000")
            other.add(revised, wait=False)
            other.compact()
        return embed(texts)

    encoder.encode_documents = write_and_embed
    retriever.catch_up()
    assert len(encoder.documents) == len(set(encoder.documents)) == 61
    assert_is_like_a_build(retriever, [revised, *NOTES[2:]])


def test_vectors_of_a_model_that_was_replaced_meanwhile_are_dropped(retriever, encoder, tmp_path):
    other, embed = HybridRetriever(tmp_path / "index", model=encoder), encoder.encode_documents

    def reindex_and_embed(texts):
        other.reindex(model=WordEncoder("other"))
        other.add(Document(NOTES[0].text + " again", "000"), wait=False)
        return embed(texts)

    encoder.encode_documents = reindex_and_embed
    with pytest.raises(ModelError, match="'other'"):
        retriever.catch_up()
    assert other.catch_up() == 1
    assert_is_like_a_build(other, [other.get("000"), *NOTES[1:]], WordEncoder("other"))


def test_two_at_once_embed_nothing_twice(retriever, encoder, tmp_path):
    other = HybridRetriever(tmp_path / "index", model=encoder)
    with ThreadPoolExecutor() as pool:
        left = list(pool.map(lambda r: (r.catch_up(), r.pending())[1], [retriever, other]))
    assert left == [0, 0] and len(encoder.documents) == 60
    assert_is_like_a_build(retriever, NOTES)


def test_an_add_that_waits_embeds_its_unchanged_documents_and_no_others(retriever, encoder):
    assert retriever.add(NOTES[20:45]) == (0, 0, 25)
    assert encoder.documents == [note.text for note in NOTES[20:45]]
    assert retriever.pending() == 35


@pytest.mark.parametrize("upkeep", ["compact", "reindex", "save", "rename"])
def test_cached_vectors_outlast_upkeep(retriever, encoder, tmp_path, upkeep):
    one_step(retriever)
    retriever.delete("059")
    notes = NOTES[:59]
    if upkeep == "save":
        retriever.save(tmp_path / "copy")
        assert HybridRetriever.check(tmp_path / "copy") == []
        retriever = HybridRetriever(tmp_path / "copy", model=encoder)
    elif upkeep == "rename":
        notes = [Document(note.text, f"new {note.id}") for note in notes]
        retriever.add(notes, wait=False)
        retriever.delete(filter={"n": {"$exists": True}})
    else:
        getattr(retriever, upkeep)()
    assert retriever.catch_up() == (0 if upkeep == "reindex" else 59 - STEP)
    assert len(encoder.documents) == 59
    assert_is_like_a_build(retriever, notes)


def test_damaged_vectors_are_pending_again(retriever, encoder, tmp_path):
    one_step(retriever)
    with closing(sqlite3.connect(tmp_path / "index/catalogue.sqlite")) as catalogue, catalogue:
        catalogue.execute("UPDATE vectors SET content = zeroblob(length(content))")
    reopened = HybridRetriever(tmp_path / "index", model=encoder)
    assert reopened.catch_up() == 60
    assert_is_like_a_build(reopened, NOTES)


def test_own_vectors_cannot_shut_out_the_pending_ones(retriever):
    with pytest.raises(ModelError, match="dimension"):
        retriever.add(Document("mine", embedding=[1, 0, 0]))
    assert retriever.catch_up() == len(retriever) == 60


def test_without_a_model_nothing_is_pending():
    retriever = HybridRetriever(model=None)
    retriever.add(NOTES, wait=False)
    assert retriever.pending() == retriever.catch_up() == 0


def test_a_sync_commits_all_text_first_and_resumes_with_no_file_changed(tmp_path, encoder):
    (folder := tmp_path / "docs").mkdir()
    for note in NOTES:
        (folder / f"{note.id}.txt").write_text(note.text)
        os.utime(folder / f"{note.id}.txt", (0, 0))
    retriever = HybridRetriever(tmp_path / "index", model=encoder)
    with pytest.raises(KeyboardInterrupt):
        sync(retriever, folder, progress=lambda done, total: done and interrupt())
    assert len(retriever) == 60 and 0 < retriever.pending() < 60
    assert sync(retriever).files_read == retriever.pending() == 0
    assert len(encoder.documents) == 60
