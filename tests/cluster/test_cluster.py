"""The cluster. The tests that need Ray are in cluster_cases.py, and run in a process apart."""

import re
import subprocess
import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import pytest
from local_ray import run_isolated

pytest.importorskip("ray")

from hybrid_retriever.cluster import ClusterRetriever
from hybrid_retriever.cluster.layout import Layout, creating, shard_of
from hybrid_retriever.errors import InputError, StorageError
from hybrid_retriever.settings import Settings

CASES = Path(__file__).with_name("cluster_cases.py")


@pytest.fixture(scope="module")
def outcomes(minilm, tmp_path_factory):  # the model is cached first: there is no network inside
    folder = tmp_path_factory.mktemp("cluster")
    options = [f"--junitxml={folder}/report.xml", f"--basetemp={folder}/cases", "--tb=short"]
    run_isolated([sys.executable, "-m", "pytest", "-p", "no:cacheprovider", CASES, *options])
    cases = ElementTree.parse(folder / "report.xml").iter("testcase")
    return {case.get("name"): case for case in cases}


@pytest.mark.parametrize("name", re.findall(r"^def test_(\w+)", CASES.read_text(), re.MULTILINE))
def test_on_two_nodes(outcomes, name):
    for problem in outcomes[f"test_{name}"]:
        if problem.tag == "skipped":
            pytest.skip(problem.get("message"))
        pytest.fail(problem.text, pytrace=False)


def test_ray_is_never_started_unasked(tmp_path, monkeypatch):
    import ray

    monkeypatch.setattr(ray, "init", lambda: pytest.fail("Ray was started"))
    with pytest.raises(InputError, match=r"ray\.init"):
        ClusterRetriever(tmp_path / "kb", shards=2)
    assert not (tmp_path / "kb").exists()


def test_the_missing_extra_is_named():
    code = "import sys; sys.modules['ray'] = None; import hybrid_retriever.cluster"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "hybrid-retriever[cluster]" in result.stderr


def test_the_hash_is_even_and_never_changes():
    assert shard_of("", 1 << 64) == 0x2D06800538D394C2  # XXH3's published value
    assert shard_of("données", 7) == shard_of("données".encode(), 7)
    counts = Counter(shard_of(str(number), 8) for number in range(8000))
    assert all(900 < counts[shard] < 1100 for shard in range(8))


def test_a_creation_that_failed_is_no_cluster_and_can_be_repeated(tmp_path):
    with pytest.raises(KeyboardInterrupt), creating(tmp_path, 3, Settings(), 1):
        raise KeyboardInterrupt
    assert Layout.read(tmp_path) is None
    with creating(tmp_path, 2, Settings(), 1):
        pass
    assert Layout.read(tmp_path).shards == len(list(tmp_path.glob("shard-*"))) == 2


def test_shards_that_lost_their_cluster_file_are_left_alone(tmp_path):
    with creating(tmp_path, 2, Settings(), 1):
        pass
    (tmp_path / "cluster.json").write_text("{")
    with pytest.raises(StorageError, match=r"cannot read .*cluster\.json"):
        Layout.read(tmp_path)
    (tmp_path / "cluster.json").unlink()
    with pytest.raises(StorageError, match="not a cluster"), creating(tmp_path, 2, Settings(), 1):
        pass
    assert len(list(tmp_path.glob("shard-*/catalogue.sqlite"))) == 2
