"""Work that a search hands to a spare thread."""

import subprocess
import sys
import threading

import numpy as np
import pytest

from hybrid_retriever import DenseIndex, parallel
from hybrid_retriever.dense import scan

LATE_SEARCH = """
import threading
from hybrid_retriever.parallel import run_in_background

def late():
    threading.main_thread().join()
    print(*(run_in_background(lambda: "done")() for _ in range(2)))

threading.Thread(target=late).start()
"""


@pytest.fixture(autouse=True)
def one_spare_thread(monkeypatch):
    monkeypatch.setattr(parallel, "cores", lambda: 2)
    monkeypatch.setattr(parallel, "_last_caller", threading.get_ident())
    parallel._spare_threads.cache_clear()
    yield
    parallel._spare_threads.cache_clear()


def test_the_caller_does_a_task_once_if_no_thread_is_free():
    is_over, threads = threading.Event(), []
    parallel.run_in_background(is_over.wait)
    result = parallel.run_in_background(lambda: threads.append(threading.current_thread()))
    result(), result()
    is_over.set()
    assert threads == [threading.current_thread()]


def test_an_error_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        parallel.run_in_background(lambda: 1 / 0)()


def test_it_works_after_the_main_thread_has_ended():
    assert subprocess.check_output([sys.executable, "-c", LATE_SEARCH], text=True) == "done done\n"


def test_segments_scanned_side_by_side_give_the_same_neighbours(monkeypatch):
    vectors = np.random.default_rng(0).standard_normal((3 * scan.COMPRESS_FROM, 128), np.float32)
    index = DenseIndex(128)
    index.add(vectors[scan.COMPRESS_FROM :])
    index.add(vectors[: scan.COMPRESS_FROM])
    expected = [index.search(vector).ids.tolist() for vector in vectors[::3000]]
    offered = []
    monkeypatch.setattr(scan, "THREADS_FROM", 0)
    monkeypatch.setattr(
        scan,
        "run_in_background",
        lambda task: offered.append(1) or parallel.run_in_background(task),
    )
    assert [index.search(vector).ids.tolist() for vector in vectors[::3000]] == expected
    assert offered
