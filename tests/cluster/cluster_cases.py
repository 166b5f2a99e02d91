"""Tests on a real Ray cluster of two nodes. test_cluster.py runs them, cut off from the network."""

import asyncio
import os
import random
import shutil
import signal
import sqlite3
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from datetime import date
from pathlib import Path
from unittest.mock import Mock

import local_ray
import pytest
import ray
from conftest import MINILM, WordEncoder
from embeddings_server import EmbeddingsServer
from filelock import FileLock
from sample_languages import ENGLISH, GERMAN
from sample_languages import notes as varied

from hybrid_retriever import HybridRetriever, evaluate
from hybrid_retriever.cluster import ClusterRetriever
from hybrid_retriever.cluster.layout import shard_of
from hybrid_retriever.cluster.link import Call
from hybrid_retriever.context import topic
from hybrid_retriever.errors import InputError, ModelError, PassagesRefused, StorageError
from hybrid_retriever.evaluation import Quote, compare_models
from hybrid_retriever.evaluation.sampling import sample_documents

WORDS = [f"w{number}" for number in range(150)]
QUERIES = ["w0 w1", "w3 w40 w7", "w149", "absent", "", "w2 tieed"]
SEARCHES = [
    {},
    {"mode": "sparse", "k": 300},
    {"mode": "dense", "k": 40},
    {"unit": "document"},
    {"filter": {"tenant": "b", "day": {"$gte": date(2020, 1, 10)}}},
    {"filter": {"tenant": "nobody"}},
    {"phrases": "w0 w1", "weights": {"sparse": 3}, "k1": 2, "depth": 20},
    {"phrasings": ["w9 w2"], "boost": {"day": 0.5}, "rankings": {"clicks": ["d9", "d4", "x"]}},
    {"history": ["w3 w9", {"role": "assistant", "content": "w2 w11 w40"}]},
    {"diversity": 0.5, "max_per_document": 1, "min_similarity": 0.1},
]


def notes(count, seed=0, prefix="d"):
    """Skewed words and lengths, so that no shard's own statistics equal the whole's."""
    rng = random.Random(seed)

    def words(most):
        return " ".join(rng.choices(WORDS, [1 / n for n in range(1, 151)], k=rng.randint(1, most)))

    return [
        {
            "id": f"{prefix}{number}",
            "title": words(3) if number % 3 else "",
            "text": f"{words(60)} {prefix}{number}" if number % 10 else "w0 w1 tied",
            "metadata": {"tenant": rng.choice("abc"), "day": date(2020, 1, rng.randint(1, 28))},
        }
        for number in range(count)
    ]


def lines(count):
    """Documents of one passage, each with a text of its own."""
    return [{"id": f"n{number}", "text": f"line n{number}"} for number in range(count)]


class Watched(WordEncoder):
    """Lists in `folder` what any process embeds. A file there gives a text an order."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def order(self, action, text):
        (self.folder / action).write_text(text)

    def embedded(self):
        texts = [text for log in self.folder.glob("*.log") for text in log.read_text().splitlines()]
        return Counter(text for text in texts if text.startswith("line"))

    def encode_documents(self, texts):
        if self._is_ordered("die", texts):
            os.kill(os.getpid(), signal.SIGKILL)
        if self._is_ordered("fail", texts):
            raise ConnectionError("the embeddings service is down")
        if self._is_ordered("hold", texts):
            until(lambda: (self.folder / "go").exists())
        with (self.folder / f"{os.getpid()}.log").open("a") as log:
            log.writelines(text + "\n" for text in texts)
        return WordEncoder.encode_queries(self, texts)

    def _is_ordered(self, action, texts):
        try:
            if (self.folder / action).read_text() in texts:
                (self.folder / action).unlink()
                return True
        except FileNotFoundError:
            pass
        return False


class Meddling(WordEncoder):
    """Acts once in the middle of a search: after its shards are pinned, before its legs run."""

    def __init__(self, action):
        super().__init__()
        self.actions = [action]

    def encode_queries(self, texts):
        while self.actions:
            self.actions.pop()()
        return super().encode_queries(texts)


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def refusal(cluster):
    with pytest.raises(StorageError) as error:
        len(cluster)
    return str(error.value)


def actors(cluster):
    return [ray._private.state.actors(link.actor._actor_id.hex()) for link in cluster.backend.links]


def kill(cluster, shard):
    os.kill(actors(cluster)[shard]["Pid"], signal.SIGKILL)


def assert_ranks_alike(cluster, single, searches=SEARCHES):
    """Hits are compared whole and exactly: order, text, metadata, scores, and each leg's."""
    assert len(cluster) == len(single)
    for options in searches:
        for query in QUERIES:
            assert cluster.search(query, **options) == single.search(query, **options), options


@pytest.fixture(scope="module", autouse=True)
def nodes():
    with local_ray.two_nodes() as cluster:
        yield cluster


def filled(make):
    retriever = make(model=WordEncoder(), passage_tokens=32)
    for part in (notes(400)[:300], notes(400)[300:]):
        retriever.add(part)
    return retriever


@pytest.fixture(scope="module")
def single():
    """The oracle. A test that changes `three` changes this likewise."""
    return filled(HybridRetriever)


@pytest.fixture(scope="module")
def three(nodes, tmp_path_factory):
    path = tmp_path_factory.mktemp("données 索引")
    with filled(lambda **options: ClusterRetriever(path, 3, **options)) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def ingesting(nodes, tmp_path_factory):
    with ClusterRetriever(tmp_path_factory.mktemp("ingest"), 2, model=WordEncoder()) as cluster:
        yield cluster


def test_documents_are_ranked_over_all_shards(ingesting):
    single = HybridRetriever(model=WordEncoder())
    text = "\f".join(each["text"] for each in notes(12))
    reports = [
        {"id": f"{firm}-{year}", "text": f"{text} {firm}", "metadata": {"year": year}}
        for firm in ("acme", "borealis", "cobalt", "dunmore", "everly")
        for year in range(2011, 2019)
    ]
    for retriever in (ingesting, single):
        retriever.add(reports)
    for query in ("w3 of acme in 2012", "w7: cobalt vs everly, 2016", "w9 in 2017"):
        for options in (
            {},
            {"depth": 3},
            {"unit": "document"},
            {"filter": {"year": {"$gt": 2011}}},
        ):
            hits = single.search(query, **options)
            assert "document" in hits[0].legs and ingesting.search(query, **options) == hits
    ingesting.delete([each["id"] for each in reports])


@pytest.fixture
def watched(ingesting, tmp_path):
    """An empty cluster of two shards, and its encoder."""
    ingesting.add({"text": "brings the key", "metadata": {"any": 1}})
    ingesting.delete(filter={"any": {"$ne": 0}})
    ingesting.compact()  # which forgets the vectors too
    encoder = Watched(tmp_path)
    return ClusterRetriever(ingesting.info()["path"], model=encoder), encoder


def test_all_shards_take_the_language_of_the_first_documents(tmp_path, caplog):
    with (
        ClusterRetriever(tmp_path, 2) as early,
        ClusterRetriever(tmp_path, model=WordEncoder()) as cluster,
    ):
        assert early.info()["undecided"] == ["language"]
        cluster.add(GERMAN[0])
        cluster.add(varied(ENGLISH, 20))
        cluster.add(varied(ENGLISH, 40))
        assert [hit.text for hit in early.search("Haus", mode="sparse")] == GERMAN[:1]
        assert cluster.search(GERMAN[0], mode="dense")[0].text == GERMAN[0]
        assert sum("cluster with language='english'" in each for each in caplog.messages) == 1
    for folder in tmp_path.glob("shard-*/"):
        with HybridRetriever(folder, create=False) as shard:
            assert len(shard) and shard.info()["language"] == "german"


def test_a_scope_and_the_listing_calls_answer_as_on_one_index(three, single):
    ours, theirs = (each.scoped({"tenant": {"$ne": "a"}}) for each in (three, single))
    assert_ranks_alike(ours, theirs, SEARCHES[:1] + SEARCHES[4:5])
    assert list(ours.ids()) == list(theirs.ids()) != list(three.ids()) == list(single.ids())
    assert (ours.metadata_keys(), ours.info()) == (theirs.metadata_keys(), theirs.info())
    assert [ours.get(f"d{n}") for n in range(12)] == [theirs.get(f"d{n}") for n in range(12)]


def test_exact_tools_and_citations_answer_as_on_one_index(three, single):
    def answers(reader):
        hits = [(hit.matches, hit.snippet, hit.revision) for hit in reader.search("w3 w9")]
        greps = [reader.grep("W1 w", None, False, True, 7), reader.grep(r"d\d$", regex=True)]
        opened = [(reader.excerpt(f"d{n}#L1"), reader.outline(f"d{n}")) for n in range(6)]
        return hits, greps, opened, [*reader.ids(prefix="d1")], reader.metadata_strings("tenant")

    assert answers(three) == answers(single) and three.grep("w1 w").total > 7
    ours, theirs = (each.scoped({"tenant": "a"}) for each in (three, single))
    assert answers(ours) == answers(theirs) != answers(single)
    assert three.excerpt("https://example.org/missing") is None


def test_a_mirror_removes_on_all_shards_and_only_once_all_is_stored(watched):
    cluster, encoder = watched
    rows = [line | {"metadata": {"table": "t"}} for line in lines(40)]
    cluster.add([*rows[:30], {"id": "other", "text": "stays"}])
    encoder.order("fail", "line n35")
    for given, error in ((rows[30:], ConnectionError), ([], InputError)):
        with pytest.raises(error):
            cluster.add(given, replace={"table": "t"})
    assert all(row["id"] in cluster for row in rows[:30])
    held = cluster.count({"table": "t"})
    # One shard is given nothing.
    result = cluster.add(rows[:1], replace={"table": "t"}, allow_deletes=True)
    assert (result, result.removed, list(cluster.ids())) == ((0, 0, 1), held - 1, ["n0", "other"])


def test_shards_are_ordinary_indexes_on_both_nodes(three, single):
    assert {node["NodeManagerAddress"] for node in ray.nodes()} == {"127.0.0.1"}
    assert len({actor["Address"]["NodeID"] for actor in actors(three)}) == 2
    assert three.info()["passages"] == single.info()["passages"] > len(single)
    for number, folder in enumerate(sorted(Path(three.info()["path"]).glob("shard-*/"))):
        with closing(sqlite3.connect(folder / "catalogue.sqlite")) as catalogue:
            assert catalogue.execute("PRAGMA journal_mode").fetchall() == [("delete",)]
        with HybridRetriever(folder, create=False) as shard:
            hits = shard.search("w0", 1000, mode="sparse")
        assert {shard_of(hit.id, 3) for hit in hits} == {number}
    assert number == 2


def test_one_and_three_shards_rank_as_a_single_index(three, single, tmp_path):
    with filled(lambda **options: ClusterRetriever(tmp_path, 1, **options)) as one:
        assert single.search(QUERIES[0], **SEARCHES[4])
        for cluster in (one, three):
            assert_ranks_alike(cluster, single)
        results = [
            (
                each.delete([f"d{number}" for number in range(20, 500, 3)]),
                each.delete(filter={"tenant": "c"}),
                each.delete("d1"),
                each.add(notes(30, seed=1)),
            )
            for each in (single, one, three)
        ]
        assert results[0] == results[1] == results[2]
        for cluster in (one, three):
            assert_ranks_alike(cluster, single)


def test_the_other_calls_answer_as_a_single_index(three, single):
    assert three.get("d3") == single.get("d3") is not None
    assert three.get("absent") is None
    assert three.search_many(iter(QUERIES)) == single.search_many(QUERIES)
    assert asyncio.run(three.asearch("w1 w2")) == single.search("w1 w2")
    for options in ({}, {"neighbours": 1}, {"parent": True}):
        assert three.context("w3 w40", 400, **options) == single.context("w3 w40", 400, **options)
    for id in (single.search("w3 w40")[0].id, "d2", "absent"):
        assert three.explain("w3 w40", id) == single.explain("w3 w40", id)
    assert three.explain("w3", "d7", passage="d7") == single.explain("w3", "d7", passage="d7")
    labelled = {"q": "w3 d7"}, {"q": {"d7": Quote("d7"), "d8": 1}}
    assert str(evaluate(three, *labelled)) == str(evaluate(single, *labelled))
    contests = [compare_models(each, *labelled, [None]) for each in (three, single)]
    assert contests[0].entrants[0][:4] == contests[1].entrants[0][:4]
    assert sample_documents(three, ["d7"], 900) == sample_documents(single, ["d7"], 900)


def test_a_context_judges_its_subject_as_on_one_index(three, single, monkeypatch):
    monkeypatch.setattr(topic, "_coefficients", lambda recipe: (-2, 4, 3, 0.5, -0.5))
    for ours, theirs in [(three, single), [r.scoped({"tenant": "b"}) for r in (three, single)]]:
        contexts = [ours.context(query, 400, min_on_topic=0.2) for query in QUERIES]
        assert contexts == [theirs.context(query, 400, min_on_topic=0.2) for query in QUERIES]
        assert contexts[0].sources and 0 < contexts[3].on_topic < 0.2 and not contexts[3].sources


def test_a_plain_search_takes_four_round_trips(three, monkeypatch):
    sent, send = [], Call._send
    monkeypatch.setattr(Call, "_send", lambda call: (sent.append(call), send(call)))
    three.search("w3 w40", 1, weights={"document": 0})
    assert len(sent) == 3 + 3 + 3 + 1  # the text comes from the winner's shard alone
    three.search("w3 w40", 1)
    assert len(sent) <= 2 * 10 + 3 * 3


def test_an_adapter_takes_a_cluster(three, single):
    pytest.importorskip("langchain_core")
    from hybrid_retriever.integrations.langchain import LangChainRetriever

    found, expected = (LangChainRetriever(retriever=r).invoke("w3 w40") for r in (three, single))
    assert found == expected != []


def test_bad_input_is_refused_as_it_was_raised(three, tmp_path):
    path, before = three.info()["path"], len(three)
    for call, message in [
        (lambda: ClusterRetriever(path, 2), "has 3 shards, not 2"),
        (lambda: ClusterRetriever(path, language="german"), "built with language"),
        (lambda: ClusterRetriever(tmp_path / "new", 0), "shards must be"),
        (lambda: ClusterRetriever(tmp_path / "new", 1, colour=1), "unknown option"),
        (lambda: three.search("w1", phrases="?!"), "^a required phrase"),
        (lambda: three.reindex(), "a cluster cannot reindex"),
        (lambda: three.delete(), "either ids or filter"),
        (lambda: three.delete(filter={}), "non-empty"),
        (lambda: three.delete(filter={"id": {"$ne": "d1"}}), "no document has .* 'id'"),
        (lambda: three.add([*lines(2), *lines(1)]), r"item 2 \(id 'n0'\)"),
        (lambda: three.configure(k1=-1), "^k1 must be"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    with pytest.raises(StorageError, match="no cluster at"):
        ClusterRetriever(tmp_path / "new")
    with pytest.raises(ModelError, match="two models"):
        ClusterRetriever(path, model=WordEncoder("other"))
    with pytest.raises(InputError, match="cannot be pickled"):
        ClusterRetriever(path, model=Meddling(threading.Lock())).add("new")
    assert len(three) == before
    assert not (tmp_path / "new").exists()


def test_ranking_settings_are_one_for_all_drivers(three, single):
    other = ClusterRetriever(three.info()["path"], model=WordEncoder())
    own = ClusterRetriever(three.info()["path"], rrf_k=1)
    for each in (three, single):
        each.configure(weights={"dense": 0.4}, b=0.3)
    assert_ranks_alike(other, single, [{}])
    assert (own.ranking.rrf_k, own.ranking.b) == (1, 0.3)
    assert ray.get(ray.remote(lambda copy: copy.search("w1 w2")).remote(three)) == single.search(
        "w1 w2"
    )


def test_a_search_reads_one_state_while_shards_change(three, single):
    expected = single.search("w3 w40")
    best = [hit.id for hit in expected]
    meddling = Meddling(lambda: (three.delete(best), three.compact()))
    assert ClusterRetriever(three.info()["path"], model=meddling).search("w3 w40") == expected
    single.delete(best)
    assert three.search("w3 w40") == single.search("w3 w40") != expected


def test_finished_searches_leave_no_views_behind(ingesting):
    for _ in range(20):
        ingesting.search("line")
    views = ingesting.backend.links[0].actor.__ray_call__.remote(lambda shard: len(shard._views))
    assert ray.get(views) <= 2


def test_a_search_starts_again_if_a_shard_dies_under_it(three, single):
    before = actors(three)[1]
    cluster = ClusterRetriever(three.info()["path"], model=Meddling(lambda: kill(three, 1)))
    assert cluster.search_many(iter(QUERIES)) == single.search_many(QUERIES)
    after = actors(three)[1]
    assert (after["ActorID"], after["NumRestarts"]) == (before["ActorID"], 1)  # Ray's own doing


def test_resharding_embeds_nothing_and_ranks_alike(three, single, tmp_path):
    encoder, copied = Watched(tmp_path), []
    source = ClusterRetriever(three.info()["path"], model=encoder)
    source.reshard(tmp_path / "two", 2, progress=copied.append)
    assert sum(copied) == len(single)
    with ClusterRetriever(tmp_path / "two", model=encoder) as two:
        assert two.info()["shards"] == 2
        assert_ranks_alike(two, single)
        assert two.add(single.get("d3")).unchanged == 1
    assert not list(tmp_path.glob("*.log"))
    with pytest.raises(StorageError, match="already holds a cluster"):
        three.reshard(tmp_path / "two", 2)


def test_a_write_during_a_reshard_fails_the_copy(watched, tmp_path):
    cluster, _ = watched
    cluster.add(lines(5))
    with pytest.raises(StorageError, match="changed while it was copied"):
        cluster.reshard(tmp_path / "one", 1, progress=lambda _: cluster.delete("n1"))
    with pytest.raises(StorageError, match="no cluster"):
        ClusterRetriever(tmp_path / "one")


def test_a_shard_killed_in_mid_ingest_loses_nothing(watched):
    cluster, encoder = watched
    documents, pids = lines(2000), [actor["Pid"] for actor in actors(cluster)]
    encoder.order("die", "line n1300")
    assert sum(cluster.add(documents)) == len(cluster) == 2000
    assert [actor["Pid"] in pids for actor in actors(cluster)].count(False) == 1
    assert encoder.embedded() == Counter(document["text"] for document in documents)
    single = HybridRetriever(model=WordEncoder())
    single.add(documents)
    assert cluster.search("line n1300", 2000) == single.search("line n1300", 2000)


def test_a_failed_ingest_is_completed_by_running_it_again(watched):
    cluster, encoder = watched
    documents = lines(2000)
    encoder.order("fail", "line n700")
    with pytest.raises(ConnectionError, match="service is down") as failure:
        cluster.add(documents)
    stored = len(cluster)
    assert 512 < stored < 2000
    assert f"{stored:,} documents" in failure.value.__notes__[0]
    assert cluster.get("n700") is None
    assert cluster.add(documents) == (2000 - stored, 0, stored)
    assert encoder.embedded() == Counter(document["text"] for document in documents)


def test_a_slow_shard_holds_back_the_source_but_no_search(watched):
    cluster, encoder = watched
    cluster.add("early bird")
    source = iter(lines(3000))
    encoder.order("hold", "line n0")
    other = 1 - shard_of("n0", 2)
    its_share = sum(shard_of(f"n{number}", 2) == other for number in range(1024))
    with ThreadPoolExecutor() as pool:
        adding = pool.submit(cluster.add, source)
        try:
            until(lambda: len(cluster) == 1 + its_share)  # both work at once
            assert cluster.search("early bird")[0].text == "early bird"
            assert source.__length_hint__() == 3000 - 2 * 2 * 256  # two batches a shard
        finally:
            encoder.order("go", "")
        assert adding.result().added == 3000


def test_a_write_that_arrives_after_its_error_undoes_no_later_one(watched, monkeypatch):
    cluster, _ = watched
    hasty, delayed = ClusterRetriever(cluster.info()["path"], timeout=0.5), []

    def lose(call):  # as a partition does, whose packets arrive once it heals
        delayed.append(call)
        call._reference = ray.put(None)

    with monkeypatch.context() as patch:
        patch.setattr(Call, "_send", lose)
        patch.setattr(Call, "_answer", Mock(side_effect=ray.exceptions.GetTimeoutError))
        patch.setattr(ray, "cancel", Mock())
        with pytest.raises(StorageError, match="away"):
            hasty.delete("n0")
    cluster.add(lines(1))
    [call] = delayed
    call._send()
    ray.get(call._reference)
    assert "n0" in cluster


def test_two_mirrors_at_once_leave_the_documents_of_one(watched):
    cluster, _ = watched
    first, second = lines(8)[:4], lines(8)[4:]

    def start_second(_):
        if not others:
            others.append(pool.submit(cluster.add, second, replace="all"))
            wait(others, timeout=1)  # were it not kept waiting, it would be done by then

    with ThreadPoolExecutor() as pool:
        others = []
        cluster.add(first, replace="all", progress=start_second)
    assert (others[0].result().added, list(cluster.ids())) == (4, ["n4", "n5", "n6", "n7"])


def test_a_large_deletion_waits_for_a_yes_however_often_it_is_tried(watched):
    cluster, _ = watched
    old, renamed = lines(60)[:14], lines(60)[14:]  # too few on one shard to count as large there
    cluster.add(old)
    for _ in range(2):
        with pytest.raises(InputError, match="14 of 14"):
            cluster.add(renamed, replace="all")
    assert cluster.add(renamed, replace="all", allow_deletes=True).removed == 14
    assert cluster.add(renamed[12:], replace="all").removed == 12


def test_a_ray_dataset_is_ingested(watched):
    pytest.importorskip("pyarrow")
    cluster, _ = watched
    rows = [{**line, "metadata": {"number": n}} for n, line in enumerate(lines(600))]
    assert (
        cluster.add(ray.data.from_items(rows, override_num_blocks=3).map(lambda row: row)).added
        == 600
    )
    assert [hit.id for hit in cluster.search("line", filter={"number": 7})] == ["n7"]


def test_racing_drivers_cannot_mix_dimensions(tmp_path):
    ids = [next(id for id in map(str, range(99)) if shard_of(id, 2) == n) for n in range(2)]
    drivers, ready = [], threading.Barrier(2)

    def add(number):
        def documents():
            ready.wait()  # by now, both have seen a cluster without vectors
            yield {"id": ids[number], "text": "a-b", "embedding": [1] * (3 + number)}

        driver = ClusterRetriever(tmp_path, 2, model=None, analyzer=lambda text: text.split())
        drivers.append(driver)
        return driver.add(documents())

    with ThreadPoolExecutor() as pool:
        errors = [adding.exception() for adding in [pool.submit(add, n) for n in range(2)]]
    [error] = filter(None, errors)
    assert isinstance(error, InputError) and "dimensions" in str(error)
    assert actors(drivers[0])[0]["Pid"] == actors(drivers[1])[0]["Pid"]
    # The other shard has no vectors, and takes part all the same.
    drivers[0].add({"id": ids[errors.index(error)], "text": "a-b"})
    assert len(drivers[0].search("a-b", diversity=0.5)) == 2
    assert not drivers[0].search("a")


def test_a_folder_has_one_owner_and_outlives_its_first_driver(tmp_path):
    first = ClusterRetriever(tmp_path, 1, model=None)
    second, hasty = ClusterRetriever(tmp_path), ClusterRetriever(tmp_path, timeout=3)
    first.add("oak desk")
    first.close()
    with pytest.raises(StorageError, match="closed"):
        len(first)
    with FileLock(tmp_path / "shard-0000.lock", 60):  # as another Ray cluster would
        with pytest.raises(StorageError, match=r"shard 0 .* away for 3 s"):
            hasty.add("tin cup")
        until(lambda: "in use by another Ray cluster" in refusal(hasty))
    assert [hit.text for hit in second.search("oak tin")] == ["oak desk"]


def test_a_lost_folder_is_not_taken_for_an_empty_shard(ingesting, tmp_path):
    shutil.copytree(ingesting.info()["path"], tmp_path / "copy")
    shutil.rmtree(tmp_path / "copy" / "shard-0000")
    with pytest.raises(StorageError, match="shard-0000 is missing"):
        ClusterRetriever(tmp_path / "copy")


def test_a_shard_that_cannot_start_says_why(tmp_path):
    class Uninstalled:
        def __call__(self, text):
            return text.split()

        def __reduce__(self):
            return __import__, ("only_on_the_driver",)

    with pytest.raises(StorageError, match=r"(?s)cannot start.*only_on_the_driver"):
        ClusterRetriever(tmp_path, 1, model=None, analyzer=Uninstalled())


def test_a_real_model_on_a_gpu_node_that_is_lost_and_replaced(nodes, minilm, tmp_path):
    """The GPU is one of Ray's logical resources: this tests placement, not CUDA."""
    texts = ["The cat sleeps.", "Invoices are due in March.", "A dog barks.", "Rain is forecast."]
    single = HybridRetriever(model=minilm)
    single.add(texts)
    node = local_ray.add_node(nodes, num_gpus=1)
    until(lambda: ray.available_resources().get("GPU"))
    with ClusterRetriever(tmp_path, 2, model=MINILM) as cluster:
        assert {actor["Address"]["NodeID"] for actor in actors(cluster)} == {node.node_id}
        until(lambda: not ray.available_resources().get("GPU"))  # half each
        cluster.add(texts)
        assert cluster.search("kitten") == single.search("kitten")
        assert cluster.search("kitten")[0].text == texts[0]

        hasty = ClusterRetriever(tmp_path, timeout=3)
        assert hasty.backend.links[0].options["num_gpus"] == 0.5  # for a restart
        nodes.remove_node(node, allow_graceful=False)
        until(lambda: all(actor["State"] != "ALIVE" for actor in actors(cluster)))
        started = time.monotonic()
        with pytest.raises(StorageError, match=r"shard 0 .* away for 3 s"):
            hasty.search("cat", mode="sparse")
        assert time.monotonic() - started > 2.5

        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(cluster.search, "kitten")
            node = local_ray.add_node(nodes, num_gpus=1)
            assert waiting.result() == single.search("kitten")
    nodes.remove_node(node, allow_graceful=False)


def test_text_comes_first_and_the_shards_catch_up(tmp_path):
    single = HybridRetriever(model=WordEncoder(), passage_tokens=32)
    with ClusterRetriever(tmp_path, 2, model=WordEncoder(), passage_tokens=32) as cluster:
        for each in (single, cluster):
            each.add(notes(60)[:30])
            each.add(notes(60)[30:], wait=False)
        pending = cluster.pending()
        assert 0 < cluster.pending({"tenant": "b"}) < pending
        assert cluster.search("d59")[0].id == "d59"
        assert cluster.catch_up() == pending
        single.catch_up()
        assert cluster.info()["pending"] == 0
        assert_ranks_alike(cluster, single)


def set_address(shard, address):
    os.environ["OPENAI_BASE_URL"] = address


def test_passages_that_a_hosted_model_refuses_are_named(tmp_path):
    server = EmbeddingsServer()
    server.fault = lambda inputs: "zeppelin" in str(inputs) and (400, {}, {})
    odd = [{"id": f"z{number}", "text": f"zeppelin {number}"} for number in range(8)]
    options = {"model": "openai:words", "request_fields": {"user": "me"}}
    with ClusterRetriever(tmp_path, 2, **options) as cluster:
        for link in cluster.backend.links:
            link.write(set_address, server.url).result()
        assert sorted(cluster.add([*odd[:4], "oak desk"]).refused) == ["z0", "z1", "z2", "z3"]
        cluster.add([*odd[4:], "elm chair"], wait=False)
        with pytest.raises(PassagesRefused, match="'z4', 'z5', 'z6', 'z7'"):
            cluster.catch_up()
        assert (len(cluster), cluster.pending()) == (10, 0)
    server.stop()
