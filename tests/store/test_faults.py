"""Kills, interrupts, full disks, failing encoders and damaged files.

To run them at length: KILL_ROUNDS=200 CTRL_C_STRIDE=1 pytest tests/store/test_faults.py
"""

import errno
import itertools
import os
import random
import shutil
import signal
import sqlite3
import sys
import time
from collections import Counter
from contextlib import closing
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath

import numpy as np
import pytest
from conftest import WordEncoder

from hybrid_retriever import Document, HybridRetriever
from hybrid_retriever.errors import StorageError
from hybrid_retriever.store import document_store, files, store
from hybrid_retriever.store.database import file_uri
from hybrid_retriever.write import embedding, segments, writing

KILL_ROUNDS = int(os.environ.get("KILL_ROUNDS", "8"))
CTRL_C_STRIDE = int(os.environ.get("CTRL_C_STRIDE", "7"))  # 1 tries every place on disk too
ENCODER = WordEncoder(dimension=8)
IDS = [*"abcdefgh", "new"]
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def opened(path):
    return HybridRetriever(path, model=ENCODER, timeout=2)


def filled(path):
    retriever = opened(path)
    retriever.add(Document(f"note {id} chevaux", id, metadata={"id": id}) for id in IDS[:-1])
    retriever.delete("h")
    return retriever


def state(retriever, ids=IDS):
    """What the catalogue and both legs hold."""
    hits = retriever.search("note cheval", 1000, embedding=np.arange(1, 9))
    return [retriever.get(id) for id in ids], hits


def assert_next_write_leaves_no_orphans(retriever, path):
    retriever.delete("absent")
    if path:
        names = {name for name in os.listdir(path) if not name.startswith(("catalogue.", "write."))}
        assert len({Path(name).stem for name in names}) == retriever.info()["segments"]


@pytest.fixture
def documents_in_files(monkeypatch):
    """As in a large index. A small documents file is kept in the catalogue."""
    monkeypatch.setattr(store, "INLINE_BYTES", 0)


OPERATIONS = {
    "add": lambda r: r.add([Document("note again", "a"), Document("note", "new")]),  # and merge
    "delete": lambda r: r.delete(filter={"id": {"$lt": "f"}}),  # and rewrite the worn segment
    "compact": lambda r: r.compact(),
    "reindex": lambda r: r.reindex(language="french"),
}
WRITE_PATH = tuple(
    str(Path(writing.__file__).parents[1] / name)
    for name in (
        *("write/writing.py", "write/segments.py", "store/store.py", "store/catalogue.py"),
        *("store/database.py", "store/files.py", "store/embedding_cache.py"),
    )
)


def ctrl_c(frame, event, function):
    """Python raises it as a function starts, or as a C function returns."""
    # No Python code can guard the instant between a lock and its `try`, or the start of a clean-up.
    unguardable = frame.f_code.co_name in ("__exit__", "close") or (
        event == "c_return" and function.__name__ in ("acquire", "__enter__")
    )
    return KeyboardInterrupt() if event in ("call", "c_return") and not unguardable else None


def full_disk(frame, event, function):
    if event == "c_call" and function.__name__ in ("execute", "executemany", "commit", "connect"):
        return sqlite3.OperationalError("database or disk is full")
    if event == "c_call" and function.__name__ in ("write", "flush", "fsync", "open", "listdir"):
        return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return None


class Injector:
    """Each run raises a fault at one more place: a line of the write path, in one of its steps."""

    def __init__(self, fault, stride=1):
        self.fault = fault
        self.stride = stride
        self.tried = set()
        self.has_fired = True

    def run(self, action):
        """What the action raised, if anything."""
        self.has_fired, self.commits = False, 0
        sys.setprofile(self.profile)
        try:
            action()
        except (KeyboardInterrupt, StorageError) as error:
            return type(error)
        finally:
            sys.setprofile(None)
        return None

    def profile(self, frame, event, function):
        if not frame.f_code.co_filename.startswith(WRITE_PATH):
            return
        self.commits += event == "call" and frame.f_code.co_name == "changes"
        place = frame.f_code, frame.f_lineno, self.commits // 2  # a generator is called twice
        if place not in self.tried and (error := self.fault(frame, event, function)):
            self.tried.add(place)
            if len(self.tried) % self.stride == 0:
                self.has_fired = True
                raise error


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize(
    ("fault", "on_disk"), [(ctrl_c, True), (ctrl_c, False), (full_disk, True), (full_disk, False)]
)
def test_a_fault_at_any_point_leaves_one_state_whole(tmp_path, request, operation, fault, on_disk):
    if fault is full_disk:
        request.getfixturevalue("documents_in_files")
    model = filled(None)
    old = state(model)
    OPERATIONS[operation](model)
    new = state(model)
    injector = Injector(fault, CTRL_C_STRIDE if on_disk and fault is ctrl_c else 1)
    outcomes, retriever = Counter(), None
    while injector.has_fired:
        if retriever is None:
            path = tmp_path / str(len(injector.tried)) if on_disk else None
            retriever = filled(path)
        generation = retriever.local.store.snapshot().generation
        raised = injector.run(lambda: OPERATIONS[operation](retriever))  # noqa: B023
        found = state(retriever)
        allowed = {None: [new], StorageError: [old], KeyboardInterrupt: [old, new]}[raised]
        assert found in allowed
        assert not on_disk or state(opened(path)) == found
        assert_next_write_leaves_no_orphans(retriever, path)
        outcomes[raised] += 1
        if retriever.local.store.snapshot().generation != generation:
            retriever = None
    assert outcomes[KeyboardInterrupt if fault is ctrl_c else StorageError] >= 5


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("fault", [ctrl_c, full_disk])
def test_a_fault_in_save_leaves_a_whole_copy_or_none(tmp_path, documents_in_files, fault):
    retriever, copy = filled(tmp_path / "index"), tmp_path / "copy"
    expected, injector = state(retriever), Injector(fault)
    while injector.has_fired:
        raised = injector.run(lambda: retriever.save(copy))
        if (copy / "catalogue.sqlite").exists():
            assert state(opened(copy)) == expected
            shutil.rmtree(copy)
        else:
            assert raised and {file.name for file in copy.glob("*")} <= {"write.lock"}
    assert state(retriever) == expected and len(injector.tried) > 5


@needs_fork
@pytest.mark.parametrize("operation", OPERATIONS)
def test_writes_that_the_system_refuses(tmp_path, monkeypatch, operation):
    """A limit on file size fails real writes part-way, in SQLite, segments and spools alike."""
    resource = pytest.importorskip("resource")
    monkeypatch.setattr(segments, "SPOOL_BYTES", 100)
    filled(tmp_path).close()
    retriever = opened(tmp_path)
    old, usual = state(retriever), resource.getrlimit(resource.RLIMIT_FSIZE)
    for size in itertools.chain([0, 200, 1000], itertools.count(2000, 4000)):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
        try:
            OPERATIONS[operation](retriever)
            break
        except StorageError as error:
            assert str(tmp_path) in str(error)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        assert state(retriever) == state(opened(tmp_path)) == old
        assert len([*tmp_path.glob("*.segment")]) == retriever.info()["segments"]
    model = filled(None)
    OPERATIONS[operation](model)
    assert size > 1000 and state(opened(tmp_path)) == state(model)


@needs_fork
def test_an_index_opens_for_search_on_a_full_disk(tmp_path):
    resource = pytest.importorskip("resource")
    with filled(tmp_path) as retriever:
        expected, usual = state(retriever), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, usual[1]))
    try:
        reader = opened(tmp_path)
        assert state(reader) == state(opened(tmp_path)) == expected
        with pytest.raises(StorageError):
            reader.add("note")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert opened(tmp_path).delete("a") == 1
    assert "a" not in reader and reader.delete("b") == 1


@pytest.mark.parametrize(
    ("path", "uri"),
    [
        (PurePosixPath("/srv/a b?#%/é"), "file:///srv/a%20b%3F%23%25/%C3%A9"),
        (PureWindowsPath(r"C:\kb\file"), "file:///C:/kb/file"),
        (PureWindowsPath(r"\\server\share\file"), "file:////server/share/file"),
    ],
)
def test_sqlite_is_given_no_host(path, uri):
    assert file_uri(path, "mode=ro") == uri + "?mode=ro"


@pytest.mark.parametrize("error", [ConnectionError, KeyboardInterrupt])
@pytest.mark.parametrize("operation", ["add", "reindex"])
def test_an_encoder_that_raises_changes_nothing(tmp_path, monkeypatch, operation, error):
    class Failing(WordEncoder):
        def encode_documents(self, texts):
            if len(self.documents) >= self.quota:
                raise error("the service is down")
            return super().encode_documents(texts)

    monkeypatch.setattr(embedding, "BATCH_PASSAGES", 1)
    old = state(filled(tmp_path))
    for quota in range(7):
        encoder = Failing(dimension=8)
        encoder.quota = quota
        retriever = HybridRetriever(tmp_path, model=encoder)
        with pytest.raises(error, match="the service is down"):
            if operation == "add":
                retriever.add(Document(f"note {id} again", id) for id in IDS)
            retriever.reindex(model=encoder)
        assert state(retriever) == old
        assert len([*tmp_path.glob("*.segment")]) == 1


def test_a_failed_merge_is_not_a_failed_write(tmp_path, monkeypatch, caplog):
    def out_of_memory(*arguments):
        raise MemoryError("no room")

    retriever = filled(tmp_path)
    monkeypatch.setattr(segments, "_merge", out_of_memory)
    assert retriever.add(Document("note", "new")).added == 1
    assert retriever.delete("a") == 1
    assert len(opened(tmp_path)) == 7 and "unmerged: no room" in caplog.text


def write_step(retriever, number):
    """One write of an endless, repeatable history."""
    dice = random.Random(number)
    ids = dice.sample(range(60), dice.randint(1, 12))
    if number % 11 == 10:
        (retriever.compact if number % 2 else retriever.reindex)()
    elif number % 4 == 3:
        retriever.delete(ids)
    else:
        retriever.add({"id": id, "text": f"note {number} {'word ' * id}"} for id in ids)


@needs_fork
def test_kill_9_loses_nothing(tmp_path, monkeypatch):
    """KILL_ROUNDS=200 runs it at length."""
    monkeypatch.setattr(store, "INLINE_BYTES", 1500)  # some in files, some in the catalogue
    dice, model, done, ids = random.Random(0), opened(None), 0, range(60)
    filled(tmp_path / "warm")  # so that no child spends its short life on imports
    path = tmp_path / "index"
    for _ in range(KILL_ROUNDS):
        receipts, sender = os.pipe()
        if (child := os.fork()) == 0:
            try:
                retriever = opened(path)
                for number in itertools.count(done):
                    write_step(retriever, number)
                    os.write(sender, b".")
            finally:
                os._exit(1)
        os.close(sender)
        with open(receipts, "rb") as pipe:
            acknowledged = pipe.read(1)
            time.sleep(dice.uniform(0, 0.05))
            os.kill(child, signal.SIGKILL)
            assert os.WIFSIGNALED(os.waitpid(child, 0)[1])
            acknowledged += pipe.read()
        for number in range(done, done := done + len(acknowledged)):
            write_step(model, number)
        with opened(path) as retriever:
            if state(retriever, ids) != state(model, ids):  # killed between commit and receipt
                write_step(model, done)
                done += 1
            assert state(retriever, ids) == state(model, ids)
            assert_next_write_leaves_no_orphans(retriever, path)
        assert HybridRetriever.check(path) == []


@needs_fork
@pytest.mark.parametrize("operation", ["create", "save"])
def test_a_killed_create_or_save_can_be_run_again(tmp_path, operation):
    retriever = filled(None)
    filled(tmp_path / "warm")
    run = opened if operation == "create" else retriever.save

    def die_at(count):
        def profile(frame, event, function):
            if event == "c_call" and function.__name__ in ("execute", "commit", "fsync", "rename"):
                next(countdown, None) or os._exit(9)

        countdown = iter([True] * count)
        sys.setprofile(profile)

    for count in itertools.count():
        path = tmp_path / str(count)
        if (child := os.fork()) == 0:
            try:
                die_at(count)
                run(path)
            finally:
                os._exit(0)
        if os.waitpid(child, 0)[1] == 0:
            break
        if operation == "save" and not (path / "catalogue.sqlite").exists():
            retriever.save(path)
        assert state(opened(path)) == state(retriever if operation == "save" else opened(None))
    assert count >= 5


def contents(path):
    return {file.name: file.read_bytes() for file in path.iterdir() if file.name != "write.lock"}


def flip(file, at, bits=0xFF):
    with file.open("r+b") as opened:
        byte = os.pread(opened.fileno(), 1, at)[0]
        os.pwrite(opened.fileno(), bytes([byte ^ bits]), at)


def run_sql(path, statement):
    with closing(sqlite3.connect(path / "catalogue.sqlite", isolation_level=None)) as connection:
        connection.execute(statement)


@pytest.fixture
def stored(tmp_path):
    """The state of a closed index in `tmp_path`, and its one segment file."""
    with filled(tmp_path) as retriever:
        return state(retriever), next(tmp_path.glob("*.segment"))


@pytest.fixture
def mapped(monkeypatch):
    """Treat every segment as a large one, which is mapped, and verified where it is read."""
    monkeypatch.setattr(files, "READ_WHOLE_UP_TO", 0)
    monkeypatch.setattr(files, "BLOCK", 64)


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: os.truncate(file, file.stat().st_size // 2),
        lambda file: os.truncate(file, 0),
        lambda file: file.unlink(),
        lambda file: flip(file, 700, 1),
    ],
    ids=["halved", "emptied", "missing", "flipped"],
)
def test_a_damaged_segment_is_named_and_can_be_repaired(tmp_path, stored, damage):
    expected, file = stored
    damage(file)
    before = contents(tmp_path)
    with pytest.raises(StorageError, match=f"{file.name} is damaged.*--repair"):
        opened(tmp_path)
    [fault] = HybridRetriever.check(tmp_path)
    assert file.name in fault and before.items() <= contents(tmp_path).items()
    assert HybridRetriever.check(tmp_path, repair=True, model=ENCODER) == [fault]
    assert HybridRetriever.check(tmp_path) == []
    assert state(opened(tmp_path)) == expected


@pytest.mark.parametrize("array", ["first_rows", "fingerprints", "vectors"])
def test_no_write_spreads_the_damage_of_a_mapped_file(tmp_path, mapped, array):
    with filled(tmp_path) as retriever:
        expected, [file] = state(retriever), tmp_path.glob("*.segment")
    retriever = opened(tmp_path)
    flip(file, retriever.local.store.snapshot().parts[0].file.layout[array][2] + 2, 4)
    writes = [retriever.compact, lambda: retriever.save(tmp_path.with_name(tmp_path.name + "-2"))]
    for write in writes:
        with pytest.raises(StorageError, match=file.name):
            write()
    assert file.name in HybridRetriever.check(tmp_path)[0]
    retriever.reindex()
    assert state(retriever) == expected


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: os.truncate(path / "catalogue.sqlite", 5000),
        lambda path: os.truncate(path / "catalogue.sqlite", 0),
        lambda path: (path / "catalogue.sqlite").unlink(),
        lambda path: flip(path / "catalogue.sqlite", 3),
        lambda path: run_sql(path, "UPDATE state SET settings = replace(settings, '8', '9')"),
        lambda path: run_sql(path, "UPDATE segments SET layout = replace(layout, '8', '9')"),
        lambda path: run_sql(path, "DELETE FROM state"),
        lambda path: run_sql(path, "DELETE FROM document_files"),
        lambda path: run_sql(path, "PRAGMA application_id = 7"),
        lambda path: run_sql(path, "PRAGMA user_version = 99"),
    ],
    ids="cut emptied missing header settings layout state documents foreign newer".split(),  # noqa: SIM905
)
def test_an_unusable_catalogue_is_named_and_nothing_is_overwritten(tmp_path, stored, damage):
    damage(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(StorageError, match=r"catalogue\.sqlite"):
        opened(tmp_path)
    with pytest.raises(StorageError, match=tmp_path.name):
        HybridRetriever.check(tmp_path, repair=True, model=ENCODER)
    assert contents(tmp_path) == before


def test_check_finds_every_flipped_bit_of_the_catalogue_that_matters(tmp_path, stored):
    file, dice, found = tmp_path / "catalogue.sqlite", random.Random(0), 0
    whole = file.read_bytes()
    for at in dice.sample(np.flatnonzero(bytearray(whole)).tolist(), 100):
        file.write_bytes(whole)
        flip(file, at, 1 << dice.randrange(8))
        try:
            faults = HybridRetriever.check(tmp_path)
        except StorageError as error:
            faults = [str(error)]
        found += bool(faults)
        assert all(tmp_path.name in fault for fault in faults)
        if not faults:
            with opened(tmp_path) as retriever:
                assert state(retriever) == stored[0]
    assert found > 50


def test_an_open_retriever_notices_a_newer_format(tmp_path):
    retriever = filled(tmp_path)
    run_sql(tmp_path, "PRAGMA user_version = 99")
    run_sql(tmp_path, "UPDATE state SET generation = generation + 1")
    with pytest.raises(StorageError, match=r"format 99.*upgrade"):
        retriever.add("note")


OWN = [Document(f"own {n}", f"own {n}", embedding=[n + 0.1] * 7 + [-1.0]) for n in range(3)]


@pytest.mark.parametrize("array", ["texts", "metadata", "record_ids", "vectors", "embeddings"])
@pytest.mark.parametrize("read_whole_up_to", [0, files.READ_WHOLE_UP_TO])
def test_damaged_documents_are_named_and_can_be_added_again(
    tmp_path, monkeypatch, documents_in_files, array, read_whole_up_to
):
    monkeypatch.setattr(files, "READ_WHOLE_UP_TO", read_whole_up_to)
    monkeypatch.setattr(document_store, "TEXT_BLOCK", 16)
    with filled(tmp_path) as retriever:
        retriever.add(OWN)
        retriever.compact()
        originals = {id: retriever.get(id) for id in retriever.ids()}
        expected, [part] = state(retriever, originals), retriever.local.store.snapshot().parts
    file = part.files[1]
    kind, shape, offset = file.layout[array]
    flip(tmp_path / file.name, offset + int(np.prod(shape)) * np.dtype(kind).itemsize - 2)

    retriever = opened(tmp_path)
    copy = partial(retriever.save, tmp_path.with_name(tmp_path.name + "-2"))
    for read in (partial(state, retriever, originals), copy):
        with pytest.raises(StorageError, match=file.name):
            read()
    for repair in (retriever.reindex, partial(retriever.check, tmp_path, repair=True)):
        with pytest.raises(StorageError, match="are damaged, among them 'own") as error:
            repair()
    lost = [id for id in originals if repr(id) in str(error.value)]
    assert retriever.delete(lost) == len(lost) <= len(OWN)
    assert file.name in HybridRetriever.check(tmp_path, repair=True, model=ENCODER)[0]
    retriever.add(originals[id] for id in lost)
    assert state(retriever, originals) == expected and HybridRetriever.check(tmp_path) == []


def test_a_lost_segment_file_loses_no_own_embedding(tmp_path, documents_in_files):
    with opened(tmp_path) as retriever:
        retriever.add(OWN)
    next(tmp_path.glob("*.segment")).unlink()
    assert HybridRetriever.check(tmp_path, repair=True, model=ENCODER)
    assert [opened(tmp_path).get(document.id) for document in OWN] == OWN


def test_a_lost_documents_file_is_named_and_nothing_is_overwritten(tmp_path, documents_in_files):
    filled(tmp_path).close()
    (file := next(tmp_path.glob("*.documents"))).unlink()
    before = contents(tmp_path)
    for call in (opened, partial(HybridRetriever.check, repair=True, model=ENCODER)):
        with pytest.raises(StorageError, match=f"{file.name} is damaged.*restore a backup"):
            call(tmp_path)
    assert before.items() <= contents(tmp_path).items()


@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM deletions",
        "UPDATE deletions SET documents = x'01000000'",
        "UPDATE deletions SET documents = x'ffffff00'",
        "DELETE FROM segments",
    ],
)
def test_check_holds_the_segments_against_the_documents(tmp_path, stored, statement):
    run_sql(tmp_path, statement)
    if "deletions" in statement:  # a search would find the deleted document
        with pytest.raises(StorageError, match="its deletions do not fit"):
            opened(tmp_path)
    assert len(HybridRetriever.check(tmp_path, repair=True, model=ENCODER)) == 1
    assert state(opened(tmp_path)) == stored[0]


@pytest.mark.parametrize("name", ["thesis.txt", "old.segment", "catalogue.sqlite.bak"])
def test_a_folder_with_other_files_is_left_alone(tmp_path, name):
    (tmp_path / name).write_text("mine")
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(StorageError, match=name):
            opened(path)
    assert os.listdir(tmp_path) == [name] and (tmp_path / name).read_text() == "mine"
