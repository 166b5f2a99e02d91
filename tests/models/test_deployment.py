import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import MINILM

from hybrid_retriever import HybridRetriever, parallel
from hybrid_retriever.cli import precompile, run
from hybrid_retriever.errors import ModelError
from hybrid_retriever.models import local
from hybrid_retriever.models.transformer import TransformerEncoder

ROOT = Path(__file__).parents[2]
KERNEL = """
import sys
from hybrid_retriever.jit import KernelCache, kernel

@kernel
def double(number):
    return 2 * number

KernelCache.is_preparing = "prepare" in sys.argv
print(double(21), "compiled" if double.stats.cache_misses else "loaded")
"""
READING = """
import gc, sys
from importlib import import_module
from pathlib import Path
import numpy as np
import hybrid_retriever
from hybrid_retriever import HybridRetriever
from hybrid_retriever.cli.precompile import run_every_kernel
from hybrid_retriever.store import files

package = Path(hybrid_retriever.__file__).parent
for file in package.rglob("*.py"):
    if b"hybrid_retriever.jit import" in file.read_bytes():
        import_module(".".join(file.relative_to(package.parent).with_suffix("").parts))
kernels = [each for each in gc.get_objects() if type(each).__name__ == "CPUDispatcher"]
ours = [each for each in kernels if each.__module__.startswith("hybrid_retriever")]

def signatures():
    return {(each.__name__, types) for each in ours for types in each.signatures}

run_every_kernel()
precompiled = signatures()
names = {name for name, _ in precompiled}
inner = {name for each in ours for name in each.py_func.__code__.co_names}  # part of their callers
assert not (missed := {each.__name__ for each in ours} - inner - names), missed
assert names >= {"_bounds", "_unverified_blocks", "_similar", "collect", "has_phrase"}, names
assert sum(name == "collect" for name, _ in precompiled) == 2  # for codes of 16 and 32 bits
for files.READ_WHOLE_UP_TO in (1 << 30, 0):
    retriever = HybridRetriever(sys.argv[1])
    for reader in (retriever, retriever.scoped({"page": {"$ne": "api.md"}})):
        for query in ("erase deleted documents", "rerankr passsages", "keyword_fall", "", "vs api"):
            for options in (
                {},
                {"unit": "document", "phrasings": ["compact"], "boost": {"size": 1}},
                {"phrases": "an index", "max_per_document": 1, "rankings": {"r": ["api.md"]}},
                {"diversity": 0.3, "min_similarity": -1, "k": 5000},
            ):
                options["embedding"] = np.ones(4)
                reader.search(query, **options)
                reader.explain(query, "storage.md", **options)
            reader.context(query, parent=True)
            reader.search_many([query, "index"])
        reader.grep("index"), reader.grep("Index", ignore_case=True), reader.grep("a.", regex=True)
        reader.count(), reader.metadata_keys(), reader.get("storage.md"), list(reader.ids())
index = hybrid_retriever.BM25Index()
for texts in (["an index", "no index"], ["a third"] * 300):
    index.add(texts), index.search("index"), index.search_many(["index", "", "third"])
print(*signatures() - precompiled)
"""


def python(*arguments, **environment):
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | environment
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_a_prepared_kernel_loads_on_another_processor_and_path_until_its_source_changes(tmp_path):
    built, moved, cache = tmp_path / "built.py", tmp_path / "moved.py", tmp_path / "cache"
    built.write_text(KERNEL)
    shared = {"HYBRID_RETRIEVER_CACHE": str(cache), "NUMBA_CACHE_DIR": str(tmp_path / "numba")}
    assert python(built, "prepare", NUMBA_CPU_NAME="generic", **shared) == "42 compiled"
    shutil.copy(built, moved)
    assert python(moved, **shared) == "42 loaded"
    moved.write_text(KERNEL.replace("2 *", "3 *"))
    assert python(moved, **shared) == "63 compiled"


def test_precompiling_covers_all_that_reading_calls(tmp_path):
    pages = [(page.name, page.read_text("utf-8")) for page in sorted(ROOT.glob("docs/*.md"))]
    with HybridRetriever(tmp_path, model=None, language="english") as retriever:
        retriever.add({"id": id, "text": text, "metadata": {"page": id}} for id, text in pages)
        retriever.add({"text": "index", "metadata": {"size": 1}, "embedding": [1, 2, 3, 4]})
        retriever.delete("filters.md")
    assert python("-c", READING, tmp_path) == ""


def test_prepare_names_the_runtime_and_refuses_what_it_cannot_finish(
    minilm, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(precompile, "precompile", lambda: None)  # the tests above hold it
    prepare = ["prepare", "--index", str(tmp_path / "kb")]
    HybridRetriever(tmp_path / "kb").close()
    assert run(prepare) == 1
    assert "add documents first" in capsys.readouterr().err
    HybridRetriever(tmp_path / "kb", model=minilm).close()
    assert run(prepare) == 0
    assert f"{MINILM}: ONNX Runtime" in capsys.readouterr().out
    monkeypatch.setenv("HYBRID_RETRIEVER_CACHE", str(tmp_path / "kb" / "catalogue.sqlite" / "in"))
    assert run(prepare) == 1
    assert "a folder that is writable" in capsys.readouterr().err


def test_without_the_library_only_a_compiled_model_loads(minilm, tmp_path, monkeypatch):
    monkeypatch.setattr(local, "find_spec", lambda name: None)
    assert TransformerEncoder(MINILM).kind == "compiled"
    monkeypatch.setenv("HYBRID_RETRIEVER_CACHE", str(tmp_path))
    with pytest.raises(ModelError, match="run `hybrid-retriever prepare`"):
        TransformerEncoder(MINILM)


def version_1(group, quota):
    return {f"cpu/{group}cpu.cfs_quota_us": quota, f"cpu/{group}cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000\n"}, 2),
        ("0::/", {"cpu.max": "10000 100000\n"}, 1),
        ("0::/", {"cpu.max": "max 100000\n"}, sys.maxsize),
        ("0::/a/b", {"a/cpu.max": "300000 100000\n", "a/b/cpu.max": "800000 100000\n"}, 3),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/4f\n0::/", version_1("", "400000\n"), 4),
        ("2:cpu:/a", version_1("", "-1\n") | version_1("a/", "200000\n"), 2),
        ("2:cpu:/\n1:memory:/a", version_1("", "-1\n") | version_1("a/", "1000\n"), sys.maxsize),
        ("nonsense", {}, sys.maxsize),
    ],
)
def test_the_quota_of_either_version_of_control_groups(groups, files, expected, tmp_path):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert parallel.cpu_quota(str(tmp_path)) == expected


def test_threads_keep_to_the_quota_and_to_what_the_user_set(monkeypatch):
    monkeypatch.setattr(parallel, "_visible_cores", lambda: 64)
    monkeypatch.setattr(parallel, "cpu_quota", lambda: 3)
    monkeypatch.setattr(os, "environ", {"RAYON_NUM_THREADS": "7"})
    assert parallel.cores() == 3
    parallel.limit_libraries()
    assert os.environ == {"OMP_NUM_THREADS": "3", "RAYON_NUM_THREADS": "7"}
