"""A child works, whatever another thread of its parent was doing when it was forked."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import MINILM

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

# Each case has a new process, in which nothing is imported or compiled yet.
PRELUDE = """
import os, signal, sys, threading, time
from hybrid_retriever import HybridRetriever

is_busy = threading.Event()

def linger():
    if not is_busy.is_set():
        is_busy.set()
        time.sleep(0.3)

def fork_and(work):
    if not (child := os.fork()):
        signal.alarm(60)
        work()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

def fork_during(work):
    threading.Thread(target=work).start()
    assert is_busy.wait(60)
    fork_and(work)
"""
IMPORT = """
class SlowImport:
    def find_spec(self, name, *_):
        if name == "rapidfuzz.distance":
            sys.setprofile(lambda frame, *_: frame.f_code.co_name == "<module>" and linger())

retriever = HybridRetriever(model=None, language="english")
retriever.add("the harbour is closed")
sys.meta_path.insert(0, SlowImport())
fork_during(lambda: retriever.search("harbuor", typos=True)[0])
"""
KERNEL = """
from hybrid_retriever.jit import KernelCache

load = KernelCache.load_overload
KernelCache.load_overload = lambda *arguments: linger() or load(*arguments)
retriever = HybridRetriever(model=None, language="english")
fork_during(lambda: retriever.add("the harbour is closed") and retriever.search("harbour")[0])
"""
COMPILED_MODEL = """
import onnxruntime

def run(session, *arguments, run=onnxruntime.InferenceSession.run):
    with vars(session).setdefault("lock", threading.Lock()):  # as its allocator has
        linger()
        return run(session, *arguments)

onnxruntime.InferenceSession.run = run
retriever = HybridRetriever(model=sys.argv[1], language="english")
fork_during(lambda: retriever.embed(["harbour"]))
"""
UNCOMPILED_MODEL = """
from sentence_transformers import SentenceTransformer
from hybrid_retriever.models import local

local.MOST_PARAMETERS = 0
retriever = HybridRetriever(model=SentenceTransformer(sys.argv[1], device="cpu"))
retriever.embed(["harbour " * 100])
fork_and(lambda: retriever.embed(["harbour " * 100]))
"""


@pytest.mark.parametrize("case", ["IMPORT", "KERNEL", "COMPILED_MODEL", "UNCOMPILED_MODEL"])
def test_a_forked_child_does_not_hang(case, minilm):
    command = [sys.executable, "-W", "ignore", "-c", PRELUDE + globals()[case], MINILM]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
