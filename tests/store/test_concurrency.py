"""Threads, processes, event loops and read-only folders."""

import asyncio
import itertools
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from conftest import WordEncoder

import hybrid_retriever
from hybrid_retriever import Document, HybridRetriever
from hybrid_retriever.errors import StorageError
from hybrid_retriever.store import database

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*use of fork.. may lead to deadlocks"),
]
PATIENCE = 120  # seconds; only a hang takes this long
NOBODY = 65534
inherited = {}  # what forked workers find in place


def opened(path, **options):
    return HybridRetriever(path, model=WordEncoder(dimension=8), **options)


def write_version(retriever, version):
    retriever.add(Document(f"note {version}", id, metadata={"version": version}) for id in "abc")


def read_version(retriever):
    """Fails unless both legs show one committed state."""
    hits = retriever.search("note", 50, filter={"version": {"$gte": 0}})
    assert sorted(hit.id for hit in hits) == ["a", "b", "c"]
    assert all(len(hit.legs) == 2 for hit in hits)
    [version] = {hit.metadata["version"] for hit in hits}
    return version


def watch(retriever, last):
    seen = [read_version(retriever)]
    while seen[-1] < last:
        seen.append(read_version(retriever))
        threading.Event().wait(0.002)
    assert seen == sorted(seen)


def workers(count=1, method="fork", initializer=None):
    return multiprocessing.get_context(method).Pool(count, initializer)


def call(pool, function, *arguments):
    return pool.apply_async(function, arguments).get(PATIENCE)


def on_inherited(function, *arguments):
    return function(inherited["retriever"], *arguments)


@pytest.fixture(params=["memory", "folder"])
def retriever(request, tmp_path):
    with opened(tmp_path if request.param == "folder" else None) as retriever:
        write_version(retriever, 0)
        read_version(retriever)
        inherited["retriever"] = retriever
        yield retriever


on_disk = pytest.mark.parametrize("retriever", ["folder"], indirect=True)


def keep_writing(retriever, last):
    try:
        for version in range(1, last):
            write_version(retriever, version)
            retriever.add(f"filler {version}")
            if version % 7 == 0:
                (retriever.compact if version % 2 else retriever.reindex)()
    finally:
        write_version(retriever, last)


def test_eight_threads_search_while_one_writes(retriever):
    with ThreadPoolExecutor(8) as pool:
        watchers = [pool.submit(watch, retriever, 16) for _ in range(8)]
        keep_writing(retriever, 16)
        for watcher in watchers:
            watcher.result()


@on_disk
def test_processes_search_while_one_writes(retriever):
    with workers(2) as pool:
        watchers = [pool.apply_async(on_inherited, (watch, 30)) for _ in range(2)]
        keep_writing(retriever, 30)
        for watcher in watchers:
            watcher.get(PATIENCE)


@on_disk
def test_a_commit_shows_in_the_next_search_of_another_process(retriever):
    with workers() as pool:
        for version in (1, 3):
            write_version(retriever, version)
            assert call(pool, on_inherited, read_version) == version
            call(pool, on_inherited, write_version, version + 1)
            assert read_version(retriever) == version + 1


def create_and_add(path, worker):
    with opened(path) as retriever:
        for number in range(4):
            retriever.add([Document("note", f"{worker}.{number}"), Document(f"by {worker}", "all")])


def test_writers_that_race_to_create_and_fill_an_index_lose_nothing(tmp_path):
    create_and_add(None, 0)
    with workers(4) as pool:
        for path in (tmp_path / name for name in "abc"):
            pool.starmap_async(create_and_add, [(path, n) for n in range(4)], 1).get(PATIENCE)
            assert len(opened(path)) == 17 and HybridRetriever.check(path) == []


def test_a_second_writer_times_out_while_searches_go_on(retriever, tmp_path):
    def elsewhere(count):
        with ThreadPoolExecutor(1) as pool, pytest.raises(StorageError, match="another writer"):
            assert pool.submit(read_version, retriever).result() == 0
            pool.submit(write_version, second, 1).result()

    path = retriever.info()["path"]
    second = opened(path, timeout=0.05)
    first = retriever if path else second
    write_version(first, 0)
    first.reindex(progress=elsewhere)  # which holds the lock throughout
    write_version(second, 2)
    assert read_version(first) == 2


@on_disk
def test_a_writer_in_another_process_waits_its_turn(retriever, tmp_path):
    with workers() as pool:
        with retriever.local.store.writing():
            with pytest.raises(StorageError, match=r"another writer .* 0\.05 s"):
                call(pool, write_version, opened(tmp_path, timeout=0.05), 1)
            waiting = pool.apply_async(write_version, (retriever, 2))
            waiting.wait(0.2)
            assert read_version(retriever) == 0
        waiting.get(PATIENCE)
    assert read_version(retriever) == 2


def test_an_add_holds_no_lock_while_it_embeds_and_the_last_commit_wins(retriever):
    def meanwhile(count):
        retriever.delete("a")
        retriever.add([Document("other", "b"), Document("other", "d")])

    same = [Document("note 0", id, metadata={"version": 0}) for id in "abc"]
    assert retriever.add([*same, Document("mine", "d")], progress=meanwhile) == (1, 2, 1)
    assert read_version(retriever) == 0 and retriever.get("d").text == "mine"


def test_an_add_that_a_reindex_overtakes_is_refused(retriever):
    with pytest.raises(StorageError, match="re-indexed"):
        retriever.add("note", progress=lambda _: retriever.reindex(model=WordEncoder("new", 8)))
    assert len(retriever) == 3


@contextmanager
def busy(*actions):
    """Repeat each action in a thread of its own."""

    def repeat(action):
        while not stop.wait(0.001):
            action()

    stop = threading.Event()
    with ThreadPoolExecutor(len(actions)) as pool:
        running = [pool.submit(repeat, action) for action in actions]
        try:
            yield
        finally:
            stop.set()
    for each in running:
        each.result()


def test_backups_and_checks_of_a_live_index_are_consistent(retriever, tmp_path_factory):
    versions, path = itertools.count(), retriever.info()["path"]
    with busy(lambda: write_version(retriever, next(versions))):
        for _ in range(5):
            retriever.save(copy := tmp_path_factory.mktemp("copy"))
            assert opened(copy).get("a").metadata["version"] == read_version(opened(copy))
            assert HybridRetriever.check(copy) == HybridRetriever.check(path or copy) == []


def search_and_write(retriever):
    read_version(retriever)
    assert retriever.add(f"from {os.getpid()}").added == 1


def test_fork_while_other_threads_search_and_write(retriever):
    versions = itertools.count()
    with busy(lambda: write_version(retriever, next(versions)), lambda: read_version(retriever)):
        for _ in range(10):
            with workers() as pool:
                call(pool, on_inherited, search_and_write)


QUERIES = ["my link keeps failing", "what do cats eat", "ERR_CONN_RESET"]


def ask(retriever):
    hits = [retriever.search(query) for query in 2 * QUERIES] + retriever.search_many(QUERIES)
    return [[(hit.id, hit.score, set(hit.legs)) for hit in each] for each in hits]


def test_fork_and_spawn_workers_with_a_real_model(tmp_path, minilm):
    retriever = inherited["retriever"] = HybridRetriever(tmp_path, model=minilm)
    retriever.add(["ERR_CONN_RESET: the peer dropped the connection.", "Kittens like fish.", "Oak"])
    for _ in range(3):  # after a few queries the runtime starts its threads
        expected = ask(retriever)
    child = multiprocessing.get_context("fork").Process(target=ask, args=[retriever])
    child.start()
    child.join(PATIENCE)
    assert child.exitcode == 0
    with busy(lambda: ask(retriever)):
        for _ in range(3):
            with workers() as pool:
                assert call(pool, on_inherited, ask) == expected
    with workers(method="spawn") as pool:
        assert call(pool, ask, retriever) == expected


def test_an_index_in_memory_says_why_it_cannot_go_to_a_worker():
    with pytest.raises(TypeError, match="save"):
        pickle.dumps(opened(None))


async def test_the_event_loop_runs_during_asearch_and_aadd():
    class Waiting(WordEncoder):
        def encode_queries(self, texts):
            for _ in range(2):
                tick.clear()
                assert tick.wait(10), "the ticker was blocked"
            return super().encode_queries(texts)

    async def ticker():
        while True:
            await asyncio.sleep(0.01)
            tick.set()

    tick, retriever = threading.Event(), HybridRetriever(model=Waiting())
    ticking = asyncio.create_task(ticker())
    assert (await retriever.aadd("oak desk")).added == 1
    assert [hit.text for hit in await retriever.asearch("desk")] == ["oak desk"]
    ticking.cancel()


@pytest.fixture
def public():
    """A folder that any user may enter."""
    write_version(warm := opened(None), 0)  # another user may be unable to load root's modules
    read_version(warm)
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        yield Path(name)


def set_writable(folder, writable):
    for path in [folder, *folder.rglob("*")]:
        path.chmod(0o555 | 0o200 * writable)


def give_up_root():
    if os.getuid() == 0:  # whom no permission stops
        os.setgid(NOBODY)
        os.setuid(NOBODY)


def open_in_worker(path):
    inherited["retriever"] = opened(path)


@pytest.mark.parametrize("left_out", [("*-wal", "*-shm"), ("*-shm",), ()], ids=str)
@on_disk
def test_a_read_only_folder_opens_for_search(retriever, tmp_path, public, left_out):
    """It was closed cleanly, or copied with commits still in its log."""
    write_version(retriever, 1)
    if "*-wal" in left_out:
        retriever.close()
    path = shutil.copytree(tmp_path, public / "index", ignore=shutil.ignore_patterns(*left_out))
    set_writable(path, False)
    (public / "copy").mkdir()
    (public / "copy").chmod(0o777)
    with workers(initializer=give_up_root) as pool:
        call(pool, open_in_worker, path)
        assert call(pool, on_inherited, read_version) == 1
        with pytest.raises(StorageError, match="index is read-only"):
            call(pool, on_inherited, write_version, 2)
        assert call(pool, HybridRetriever.check, path) == []
        call(pool, on_inherited, HybridRetriever.save, public / "copy")
    assert read_version(opened(public / "copy")) == 1


@pytest.mark.parametrize("stays_open", [False, True])
def test_a_reader_without_write_access_sees_each_commit(public, monkeypatch, stays_open):
    monkeypatch.setattr(database, "CLOCK_TICK", 0)  # as if the commits were far apart
    writers = []
    with workers(initializer=give_up_root) as pool:
        for version in range(4):
            set_writable(public, True)
            writers.append(opened(public))
            write_version(writers[-1], version)
            if not (stays_open and version):
                writers.pop().close()
            set_writable(public, False)
            if version == 0:
                call(pool, open_in_worker, public)
            assert call(pool, on_inherited, read_version) == version


@pytest.mark.skipif(os.name != "posix" or os.getuid(), reason="needs two users")
def test_another_user_searches_while_writers_come_and_go(public):
    with opened(public) as retriever:
        write_version(retriever, 0)
        read_version(retriever)
    with workers(initializer=give_up_root) as pool:
        call(pool, open_in_worker, public)
        watcher = pool.apply_async(on_inherited, (watch, 40))
        for version in range(1, 41):
            with opened(public) as retriever:
                write_version(retriever, version)
        watcher.get(PATIENCE)


def test_a_read_only_package_folder_and_home(public):
    command = [sys.executable, "-c", SEARCH_ONCE]
    if os.getuid() == 0:
        if not shutil.which("setpriv"):
            pytest.skip("needs setpriv to run as another user")
        reads = [f"--{kind}-caps=+dac_read_search" for kind in ("inh", "ambient")]  # root's Python
        command = ["setpriv", f"--reuid={NOBODY}", *reads, *command]
        if subprocess.run([*command[:-1], ""], capture_output=True).returncode:
            pytest.skip("this system does not let setpriv change the user")
    package, ignore = Path(hybrid_retriever.__file__).parent, shutil.ignore_patterns("__pycache__")
    shutil.copytree(package, public / package.name, ignore=ignore)
    with HybridRetriever(public / "index", model=None) as retriever:
        retriever.add(["oak desk", "wool rug"])
    set_writable(public, False)
    home = {"HOME": str(public), "PYTHONPATH": str(public), "PATH": os.environ["PATH"]}
    done = subprocess.run(command, cwd=public, env=home, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("wool rug\n", "")


SEARCH_ONCE = """
import os, hybrid_retriever
assert os.path.samefile(os.path.dirname(hybrid_retriever.__path__[0]), ".")
assert not os.access(".", os.W_OK)
print(hybrid_retriever.HybridRetriever("index").search("rug")[0].text)
"""
