"""Worker processes read and split files, and give just what this process would."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import closing
from functools import partial

import psutil
import pytest
from PIL import Image
from sample_documents import docx, lines, pdf, xlsx

from hybrid_retriever import HybridRetriever, processes
from hybrid_retriever.processes import WorkerPool
from hybrid_retriever.readers import converted, read
from hybrid_retriever.readers.converters import ocr
from hybrid_retriever.readers.files import Scan
from hybrid_retriever.sync import sync
from hybrid_retriever.text.chunking import Chunker
from hybrid_retriever.write import embedding

# Children run this as they start.
ON_OPENING = """
import os, sys, time
def hook(event, arguments):
    if event == "open" and "-P" in sys.orig_argv:
        if str(arguments[0]).endswith("crash.html"):
            os.kill(os.getpid(), 9)
        if str(arguments[0]).endswith("hang.html"):
            open(str(arguments[0]) + ".begun", "w").close()
            time.sleep(600)
sys.addaudithook(hook)
"""
UNGUARDED_SCRIPT = """
import signal, sys
from hybrid_retriever import processes
from hybrid_retriever.readers import read

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
print("the script runs", flush=True)
processes.cores = lambda: 2
documents = read(sys.argv[1])
next(documents)
print("it waits", flush=True)
sys.stdin.read()
"""


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def workers_of(process):
    return [each for each in process.children() if "child_main" in " ".join(each.cmdline())]


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "files"
    folder.mkdir()
    for name in ("a", "b", "z"):
        (folder / f"{name}.html").write_text(f"<h1>Page {name}</h1><p>The ferry leaves.</p>")
    return folder


@pytest.fixture
def faulty_children(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(ON_OPENING)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))


@pytest.fixture
def use_workers(monkeypatch):
    """Once called, workers do every task, however quick it is."""
    result = WorkerPool.result

    def patient_result(pool, task, *here):
        until(lambda: task not in pool._ahead | pool._due or not pool._threads)
        return result(pool, task, *here)

    def use():
        monkeypatch.setattr(processes, "cores", lambda: 2)
        monkeypatch.setattr(processes, "START_SECONDS", 0)
        monkeypatch.setattr(WorkerPool, "result", patient_result)

    yield use
    assert not workers_of(psutil.Process())


@pytest.fixture
def converted_here(monkeypatch):
    names, items = [], converted._items
    monkeypatch.setattr(
        converted, "_items", lambda file, *rest: names.append(file.path.name) or items(file, *rest)
    )
    return names


def test_workers_give_the_same_documents_notes_and_failures_in_the_same_order(
    folder, use_workers, converted_here, monkeypatch, caplog
):
    (folder / "c.pdf").write_bytes(pdf(lines("The kiln must cool."), lines("Then glaze it.")))
    (folder / "d.docx").write_bytes(docx("<w:p><w:r><w:t>Bees carry pollen.</w:t></w:r></w:p>"))
    (folder / "broken.pdf").write_bytes(b"%PDF-1.4 and no more")
    (folder / "binary.html").write_bytes(bytes(range(256)) * 9)
    (folder / "blank.html").write_text("<p></p>")
    (folder / "latin.html").write_bytes("<p>Le café est très près du théâtre.</p>".encode("cp1252"))
    (folder / "records.csv").write_text("id,text\n1,tides\n2,moon\n")
    (folder / "workbook.docx").write_bytes(xlsx("id,text", "7,rye"))
    (folder / "own.rtf").write_text("anything")
    Image.new("L", (60, 80), 40).save(folder / "scan.pdf")
    monkeypatch.setattr(ocr, "recognise", lambda image: Scan([("slate", [0, 0, 50, 12])], []))
    options = {"converters": {".rtf": lambda path: "By a lambda."}, "id_prefix": "p/"}

    def outcome():
        caplog.clear()
        documents, retriever = list(read(folder, **options)), HybridRetriever(model=None)
        result = sync(retriever, folder, metadata=lambda path: {"name": path.name}, **options)
        return documents, result, list(map(retriever.get, retriever.ids())), caplog.messages

    with monkeypatch.context() as serial:
        serial.setattr(processes, "cores", lambda: 1)
        serial.setattr("hybrid_retriever.readers.read_ahead.is_converted", lambda *_, **__: False)
        expected = outcome()
    assert len(expected[0]) >= 10 and "files/broken.pdf" in expected[1].failed
    use_workers()
    converted_here.clear()
    assert outcome() == expected
    assert set(converted_here) == {"own.rtf", "scan.pdf"}


@pytest.mark.parametrize("model", ["minilm", "encoder", None])
def test_workers_split_as_this_process_does(tmp_path, use_workers, monkeypatch, request, model):
    for name, module in {"a.py": textwrap, "b.txt": textwrap, "c.py": shlex}.items():
        shutil.copy(module.__file__, tmp_path / name)
    monkeypatch.setattr(embedding, "SPLIT_CHARACTERS", 1)
    split_here, split = [], Chunker.split
    monkeypatch.setattr(Chunker, "split", lambda *given: split_here.append(1) or split(*given))

    def passages():
        split_here.clear()
        options = {"model": model and request.getfixturevalue(model), "overlap": 10}
        sync(retriever := HybridRetriever(**options), tmp_path, wait=False)
        [part] = retriever.local.store.snapshot().parts
        return [part.segment.entry(number) for number in range(3)]

    monkeypatch.setattr(processes, "cores", lambda: 1)
    expected = passages()
    use_workers()
    assert passages() == expected
    assert len(split_here) == (3 if model == "encoder" else 0)  # a user's object is never sent


def test_a_new_index_converts_each_file_once(folder, converted_here, monkeypatch):
    monkeypatch.setattr(processes, "cores", lambda: 1)
    sync(HybridRetriever(model=None), folder)  # which chooses its language by a sample
    assert sorted(converted_here) == ["a.html", "b.html", "z.html"]


def test_a_crash_fails_its_own_file_and_loses_nothing(
    folder, use_workers, faulty_children, monkeypatch
):
    monkeypatch.setattr(processes, "cores", lambda: 1)
    for number in range(3):  # more than there are workers
        (folder / f"{number}-crash.html").write_text("<p>Old text.</p>")
    retriever = HybridRetriever(model=None)
    sync(retriever, folder)
    for file in folder.iterdir():
        file.write_text("<p>New text.</p>")
    use_workers()
    result = sync(retriever, folder)
    assert list(result.failed) == [f"files/{number}-crash.html" for number in range(3)]
    assert all("its reader crashed" in cause for cause in result.failed.values())
    assert (result.updated, result.removed, retriever.count()) == (3, 0, 6)
    assert retriever.get("files/0-crash.html").text.strip() == "Old text."


def test_a_short_job_starts_no_worker(folder, monkeypatch):
    started = []
    monkeypatch.setattr(processes, "START_SECONDS", 600)
    monkeypatch.setattr(processes, "ChildProcess", lambda: started.append(True))
    assert len(list(read(folder))) == 3 and not started


def test_tasks_are_done_here_if_no_worker_can_start(monkeypatch):
    monkeypatch.setattr(processes, "cores", lambda: 2)
    monkeypatch.setattr(processes, "START_SECONDS", 0)
    monkeypatch.setattr(processes, "PROGRAM", "import no_such_module")
    tasks = [partial(os.getpid) for _ in range(3)]
    with closing(WorkerPool()) as pool:
        pool.add(tasks)
        until(lambda: not any(thread.is_alive() for thread in pool._threads))
        assert list(map(pool.result, tasks)) == [os.getpid()] * 3


def test_a_task_that_a_worker_cannot_take_is_done_here(use_workers):
    use_workers()
    tasks = [lambda: os.getpid(), partial(os.getpid), partial(int, "x")]
    with closing(WorkerPool()) as pool:
        pool.add(tasks)
        assert pool.result(tasks[0]) == os.getpid() != pool.result(tasks[1])
        with pytest.raises(ValueError, match="invalid literal"):
            pool.result(tasks[2])


def test_a_child_that_asks_for_input_gets_none():
    with pytest.raises(ChildProcessError, match="EOFError"):
        processes.call_in_child(input)


def test_workers_wait_while_many_results_are_not_taken(use_workers, monkeypatch):
    use_workers()
    monkeypatch.setattr(processes, "MOST_WAITING_BYTES", 1000)
    tasks = [partial(bytes, 1000) for _ in range(20)]
    with closing(WorkerPool()) as pool:
        pool.add(tasks)
        for task in tasks:
            until(lambda: pool._done)
            time.sleep(0.01)
            assert len(pool._done) <= 2
            assert pool.map(str, float, [1, 2]) == ["1", "2"]  # what is due does not wait
            assert pool.result(task) == bytes(1000)


@pytest.mark.skipif(os.name != "posix", reason="it sends signals to a group")
@pytest.mark.parametrize("how", ["Ctrl-C", "kill", "exit"])
def test_a_script_runs_once_and_leaves_no_worker_behind(folder, tmp_path, faulty_children, how):
    (folder / "hang.html").write_text("<p>Never read.</p>")
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    with subprocess.Popen(
        [sys.executable, tmp_path / "script.py", folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as script:
        # Python can lose a Ctrl-C that comes during an import, so those must be over.
        assert script.stdout.readline() + script.stdout.readline() == b"the script runs\nit waits\n"
        until((folder / "hang.html.begun").exists)
        workers = workers_of(psutil.Process(script.pid))
        interrupt = partial(os.killpg, script.pid, signal.SIGINT)
        {"Ctrl-C": interrupt, "kill": script.kill, "exit": script.stdin.close}[how]()
        script.wait(120)
        assert script.stdout.read() == b""
    assert workers
    until(lambda: not any(w.is_running() and w.status() != psutil.STATUS_ZOMBIE for w in workers))
