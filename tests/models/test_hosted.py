import json
import logging
import os
import shutil
import sqlite3
import subprocess
import sys
import threading
import traceback
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from conftest import WordEncoder
from embeddings_server import EmbeddingsServer, error
from mcp import Client

from hybrid_retriever import Document, HybridRetriever, evaluate, tune
from hybrid_retriever.cli.app import run
from hybrid_retriever.errors import EndpointDown, InputError, MissingExtra, ModelError
from hybrid_retriever.evaluation import compare_models, write_questions
from hybrid_retriever.integrations.mcp import mcp_server
from hybrid_retriever.models import encoders, endpoint, hosted
from hybrid_retriever.models.base import PROBE
from hybrid_retriever.sync import sync

MODEL = "openai:words"
KEY = "sk-test-0123456789abcdef"
TEXTS = [f"note {number} about topic{number % 7} and item{number}" for number in range(600)]


@pytest.fixture(autouse=True)
def server(monkeypatch):
    server = EmbeddingsServer()
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    yield server
    server.stop()


def built(path=None, texts=TEXTS[:20], **options):
    retriever = HybridRetriever(path, **{"model": MODEL, "language": "english"} | options)
    retriever.add(texts)
    return retriever


def assert_equals_local(retriever, texts, encoder=None):
    """The oracle: the same vectors, with no server in between."""
    local = built(None, texts, model=encoder or WordEncoder())
    for query in ("topic3 note", texts[0], texts[-1]):
        found, expected = (
            {hit.id: hit.score for hit in each.search(query, len(texts), mode="dense")}
            for each in (retriever, local)
        )
        assert found == pytest.approx(expected, abs=1e-5)


def fail_at(server, text):
    server.fault = lambda inputs: text in inputs and error(402, "no credit")


def kept(folder):
    """How many passages' vectors wait for a retry. Each model also has a row for its probe."""
    query = "SELECT count(*) - count(DISTINCT owner) FROM vectors WHERE expires"
    with closing(sqlite3.connect(folder / "catalogue.sqlite")) as database:
        return database.execute(query).fetchone()[0]


@pytest.mark.parametrize("has_base64", [True, False])
def test_shuffled_replies_in_either_encoding_give_each_text_its_vector(server, has_base64):
    server.has_base64 = has_base64
    retriever = built(None, TEXTS[:100])
    assert_equals_local(retriever, TEXTS[:100])
    assert max(map(len, server.requests)) == 32
    many = retriever.search_many(TEXTS[:70], 1, mode="dense")
    assert [hits[0].text for hits in many] == TEXTS[:70]


def test_requests_run_side_by_side(server):
    together = threading.Barrier(hosted.REQUESTS_AT_ONCE, timeout=20)
    server.fault = lambda inputs: len(inputs) == 32 and together.wait() is None
    built(None, TEXTS[: 31 * hosted.REQUESTS_AT_ONCE])
    assert not together.broken


def test_an_index_opens_by_its_path_and_stores_neither_address_nor_key(server, tmp_path):
    built(tmp_path, query_prompt="ask: ", document_prompt="text: ").close()
    assert server.billed[0] == f"text: {TEXTS[0]}"
    assert server.keys == {f"Bearer {KEY}"}
    stored = b"".join(file.read_bytes() for file in tmp_path.iterdir())
    assert KEY.encode() not in stored
    assert b"127.0.0.1" not in stored
    server.requests.clear()
    retriever = HybridRetriever(tmp_path)
    assert retriever.info()["model"] == MODEL
    assert retriever.search("item3", mode="sparse")
    assert server.requests == []
    assert retriever.search("item3")[0].legs.keys() == {"sparse", "dense"}
    assert server.requests == [["ask: item3", f"text: {PROBE}"]]


@pytest.mark.parametrize("address", [None, "", "localhost:11434", "http://[", "http://a:b"])
def test_a_key_alone_sends_nothing_anywhere(address, tmp_path, monkeypatch):
    built(tmp_path).close()
    monkeypatch.setattr("openai.OpenAI", lambda **_: pytest.fail("a client was made"))
    monkeypatch.delenv("OPENAI_BASE_URL")
    if address is not None:
        monkeypatch.setenv("OPENAI_BASE_URL", address)
    with pytest.raises(ModelError, match="address in OPENAI_BASE_URL"):
        HybridRetriever(tmp_path, keyword_fallback=True).search("item3")


@pytest.fixture
def proxy(monkeypatch):
    """It serves nothing, and records the key of each request that reaches it."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    proxy = EmbeddingsServer()
    proxy.url = proxy.url.removesuffix("/v1")
    yield proxy
    proxy.stop()


@pytest.mark.parametrize(
    ("variable", "bound", "host"),
    [
        ("HTTP_PROXY", "127.0.0.1", "LocalHost"),
        ("http_proxy", "127.0.0.1", "127.1"),
        ("ALL_PROXY", "127.0.0.1", "127.0.0.1"),
        ("HTTP_PROXY", "127.0.0.2", "127.0.0.2"),
        ("all_proxy", "::1", "[::1]"),
    ],
)
def test_text_for_this_machine_passes_no_proxy(variable, bound, host, proxy, tmp_path, monkeypatch):
    try:
        local = EmbeddingsServer(bound)
    except OSError:
        pytest.skip(f"this machine has no {bound}")
    monkeypatch.setenv(variable, proxy.url)
    monkeypatch.setenv("OPENAI_BASE_URL", f"http://{host}:{local.server_port}/v1")
    text = "A refund reaches your card in five working days, and the invoice is sent by email."
    retriever = built(texts=[text])
    assert retriever.search("refund", mode="dense")
    with pytest.raises(ModelError, match="no route"):  # the mock has no chat model
        write_questions(retriever, tmp_path / "questions.csv", "openai:chat")
    local.stop()
    assert (local.billed[0], proxy.keys) == (text, set())


def test_another_machine_is_reached_through_the_proxy(proxy, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    monkeypatch.setenv("OPENAI_BASE_URL", "http://embeddings.invalid/v1")
    with pytest.raises(ModelError, match="no route"):
        built()
    assert proxy.keys == {f"Bearer {KEY}"}


def test_every_spelling_of_this_machine_is_known():
    own = "localhost. ollama.localhost localhost.localdomain 0.0.0.0 :: ::ffff:127.0.0.1 127.8.9.1"
    others = "localhost.example.com 127.0.0.1.example.com notlocalhost 192.0.2.1 2001:db8::1 a..b"
    assert list(filter(endpoint._is_loopback, f"{own} {others}".split())) == own.split()


def test_without_the_extra_every_call_that_embeds_says_so(tmp_path, monkeypatch):
    built(tmp_path / "kb").close()
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs" / "note.txt").write_text("new text")
    monkeypatch.setitem(sys.modules, "openai", None)
    retriever = HybridRetriever(tmp_path / "kb", keyword_fallback=True)
    labels = ["item3"], [retriever.search("item3", mode="sparse")[0].id]
    for call in (
        lambda: retriever.search("item3"),
        lambda: retriever.context("item3"),
        lambda: evaluate(retriever, *labels),
        lambda: tune(retriever, *labels),
        lambda: compare_models(retriever, *labels, [None]),
        lambda: retriever.add("new text"),
        lambda: sync(retriever, tmp_path / "docs"),
    ):
        with pytest.raises(MissingExtra, match=r"pip install 'hybrid-retriever\[openai\]'"):
            call()
    assert evaluate(retriever, *labels, mode="sparse").means["sparse"]["ndcg"] == 1


def test_a_server_may_need_no_key(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    assert built().search("item3")[0].text == TEXTS[3]


@pytest.mark.parametrize("status", [400, 401, 500])
def test_a_server_that_quotes_the_key_does_not_get_it_shown(server, status, caplog):
    retriever = built()
    server.fault = lambda inputs: error(status, f"bad key {KEY}\x1b[2J")
    with caplog.at_level(logging.DEBUG), pytest.raises(ModelError) as raised:
        retriever.search("item3")
    shown = "".join(traceback.format_exception(raised.value)) + caplog.text
    assert f"status {status}" in shown
    assert KEY not in shown
    assert "\x1b" not in shown


@pytest.mark.parametrize("key", [f"{KEY}\nmore", f"{KEY}é"])
def test_a_key_that_no_header_can_hold_is_not_quoted(key, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", key)
    with pytest.raises(ModelError, match="OPENAI_API_KEY holds") as raised:
        built()
    assert KEY not in "".join(traceback.format_exception(raised.value))


def test_blank_and_long_texts_stay_within_the_limits(server):
    retriever = built(None, [Document("", id="empty"), " ".join(TEXTS), "港" * 3000])
    assert retriever.search(" ".join(TEXTS[:200]), mode="dense")
    assert retriever.embed(["", " "]).shape == (2, 32)
    with pytest.raises(InputError, match="name the hosted model"):
        HybridRetriever(model="openai:")


def test_an_ingest_outlasts_rate_limits_errors_and_a_time_out(server, monkeypatch):
    monkeypatch.setattr(endpoint, "WRITE_LIMITS", (1.0, 6, 120))
    faults, is_over = (
        [error(429, headers={"Retry-After": "1"}), error(502), None],
        threading.Event(),
    )

    def fault(inputs):
        if TEXTS[40] in inputs and faults:
            return faults.pop(0) or (is_over.wait(20) and error(504))
        return None

    server.fault = fault
    retriever = built(None, TEXTS[:100])
    is_over.set()
    assert sum(TEXTS[40] in inputs for inputs in server.requests) == 4
    assert sorted(server.billed) == sorted(TEXTS[:100])
    assert_equals_local(retriever, TEXTS[:100])


@pytest.mark.parametrize(
    "body",
    [
        b"<html>Sign in</html>",
        {},
        {"data": [{"index": 0, "embedding": [1.0] * 32}]},
        {"data": [{"index": 0, "embedding": [1.0] * 32}] * 2},
        {"data": [{"embedding": [1.0] * 32}] * 2},
        {"data": [{"index": n, "embedding": [0.0] * 32} for n in (0, 1)]},
        {"data": [{"index": n, "embedding": "not base64"} for n in (0, 1)]},
        {"data": [{"index": n, "embedding": [1.0] * (n + 1)} for n in (0, 1)]},
    ],
)
def test_a_reply_that_makes_no_sense_is_refused(server, body):
    retriever = built()
    server.fault = lambda inputs: (200, {}, body)
    with pytest.raises(ModelError, match=MODEL):
        retriever.search("item3")


@pytest.mark.parametrize("call", ["add", "add in memory", "reindex", "catch_up"])
def test_a_failed_write_pays_for_no_text_twice(server, call, tmp_path):
    path = None if "memory" in call else tmp_path
    retriever = HybridRetriever(path, model=None if call == "reindex" else MODEL)
    if "add" not in call:
        retriever.add(TEXTS, wait=False)
    write = {
        "reindex": lambda: retriever.reindex(model=MODEL),
        "catch_up": lambda: retriever.catch_up(),
    }.get(call, lambda: retriever.add(TEXTS))
    fail_at(server, TEXTS[300])
    with pytest.raises(ModelError, match="status 402"):
        write()
    assert 0 < len(server.billed) < len(TEXTS)
    assert len(retriever) == (0 if "add" in call else len(TEXTS))
    server.fail_next()
    retriever = HybridRetriever(path) if path else retriever
    write()
    assert Counter(server.billed) == Counter(TEXTS)
    assert_equals_local(retriever, TEXTS)
    assert not path or kept(path) == 0


def test_requests_that_finish_after_another_has_failed_are_kept(server, tmp_path):
    together, has_failed = threading.Barrier(3, timeout=20), threading.Event()

    def fault(inputs):
        if len(inputs) == 32:
            together.wait()
            if TEXTS[0] in inputs:
                threading.Timer(0.2, has_failed.set).start()
                return error(402)
            has_failed.wait(20)
        return None

    server.fault = fault
    with pytest.raises(ModelError):
        built(tmp_path, TEXTS[:93])
    assert kept(tmp_path) == len(server.billed) == 62


def test_a_killed_process_leaves_what_it_paid_for(server, tmp_path):
    program = (
        "import os, sys; from hybrid_retriever import HybridRetriever\n"
        "retriever = HybridRetriever(sys.argv[1], model=sys.argv[2], language='english')\n"
        "retriever.add(sys.argv[3:], progress=lambda count: os._exit(9))"
    )
    child = subprocess.run([sys.executable, "-c", program, tmp_path, MODEL, *TEXTS[:300]])
    assert (child.returncode, len(server.billed)) == (9, 256)
    built(tmp_path, TEXTS[:300])
    assert Counter(server.billed) == Counter(TEXTS[:300])


@pytest.fixture
def abandoned(server, tmp_path):
    """An index whose first add failed at its end."""
    retriever = HybridRetriever(tmp_path, model=MODEL, language="english")
    with pytest.raises(ZeroDivisionError):
        retriever.add(TEXTS[:40], progress=lambda count: 1 / 0)
    assert kept(tmp_path) == 40
    return retriever


def change(folder, statement):
    with closing(sqlite3.connect(folder / "catalogue.sqlite")) as database, database:
        database.execute(statement)


def test_what_no_retry_claims_is_not_copied_and_goes_in_time(abandoned, tmp_path):
    abandoned.save(tmp_path / "copy")
    assert kept(tmp_path / "copy") == 0
    change(tmp_path, "UPDATE vectors SET expires = expires - 8 * 24 * 3600 WHERE rowid > 11")
    abandoned.add("something else")
    assert kept(tmp_path) == 10
    with closing(sqlite3.connect(tmp_path / "catalogue.sqlite")) as database:
        vectors = [vector for (vector,) in database.execute("SELECT content FROM vectors")]
    abandoned.compact()
    left = b"".join(file.read_bytes() for file in tmp_path.iterdir() if file.is_file())
    assert not any(vector in left for vector in vectors)


def test_a_damaged_kept_vector_is_bought_again(abandoned, server, tmp_path):
    change(tmp_path, "UPDATE vectors SET content = zeroblob(129) WHERE rowid = 2")
    abandoned.add(TEXTS[:40])
    assert len(server.billed) == 41
    assert_equals_local(abandoned, TEXTS[:40])


@pytest.mark.parametrize("is_damaged", [False, True])
def test_the_vectors_of_format_2s_unfinished_writes_are_kept(server, tmp_path, is_damaged):
    """Release 0.2 embedded 4 of 10 pending texts, and 5 more for an add that then failed."""
    fixture = Path(__file__).parents[1] / "fixtures/unfinished-format-2"
    path = shutil.copytree(fixture, tmp_path / "index")
    if is_damaged:
        (path / "paid.sqlite").write_bytes(b"garbage" * 1000)
    retriever = HybridRetriever(path)
    assert (retriever.pending(), HybridRetriever.check(path)) == (6, [])
    retriever.configure(k1=1)  # which migrates it, and rewrites no segment
    assert HybridRetriever(path).pending() == 6 and not (path / "paid.sqlite").exists()
    retriever.add(TEXTS[:15])
    assert len(server.billed) == (11 if is_damaged else 6)
    assert_equals_local(retriever, TEXTS[:15])


def test_kept_vectors_do_not_serve_another_model_of_that_name(abandoned, server):
    server.model = WordEncoder("other")
    abandoned.add(TEXTS[:40])
    assert_equals_local(abandoned, TEXTS[:40], server.model)


@pytest.mark.parametrize("other", [WordEncoder("other"), WordEncoder(dimension=16)])
def test_another_model_behind_the_name_is_refused_at_once(server, other, tmp_path):
    retriever = built(tmp_path, keyword_fallback=True)
    bystander = HybridRetriever(tmp_path)
    assert bystander.search("item3")
    server.model = other
    for call in (retriever.search, retriever.add, HybridRetriever(tmp_path).search):
        with pytest.raises(ModelError, match="has changed since"):
            call("item3")
    retriever.reindex(model=MODEL)
    assert_equals_local(bystander, TEXTS[:20], other)


def test_a_change_of_model_within_a_first_add_fails_it(server):
    retriever = HybridRetriever(model=MODEL, language="english")
    with pytest.raises(ModelError, match="has changed since"):
        retriever.add(TEXTS, progress=lambda _: setattr(server, "model", WordEncoder("other")))
    assert len(retriever) == 0


def test_the_same_model_may_vary_a_little_and_have_another_name(server, tmp_path):
    server.noise = 0.03
    built(tmp_path).add(TEXTS[20:60])
    renamed = HybridRetriever(tmp_path, model="openai:renamed")
    assert not np.array_equal(*renamed.embed(["item3", "item3"]))
    assert renamed.search(TEXTS[3], mode="dense")[0].text == TEXTS[3]
    server.model = WordEncoder("other")
    with pytest.raises(ModelError, match="is not 'openai:third'"):
        HybridRetriever(tmp_path, model="openai:third")


def test_own_vectors_of_another_size_are_refused_before_any_text_is_sent(server):
    retriever = built(None, [Document("mine", embedding=[1.0, 2.0])])
    with pytest.raises(ModelError, match="gives 32 dimensions; the index has 2"):
        retriever.add("theirs")
    assert server.billed == []


def test_a_search_tries_twice_and_waits_for_no_long_rate_limit(server, monkeypatch):
    monkeypatch.setattr(endpoint, "SEARCH_LIMITS", (0.5, 1, 1))
    retriever, is_over = built(), threading.Event()
    server.fail_next(error(500))
    assert retriever.search("item3")
    for fault, message, tries in [
        (lambda inputs: error(429, headers={"Retry-After": "100"}), "status 429", 1),
        (lambda inputs: is_over.wait(20) and error(504), "did not answer in time", 1),
    ]:
        server.fault, server.requests = fault, []
        with pytest.raises(EndpointDown, match=message):
            retriever.search("item3")
        assert len(server.requests) == tries
    is_over.set()
    server.stop()
    with pytest.raises(EndpointDown, match=r"at 127\.0\.0\.1:\d+ cannot be reached"):
        retriever.search("item3")


def test_a_search_may_fall_back_to_keywords_and_says_so(server, monkeypatch, caplog):
    retriever = built(keyword_fallback=True)
    assert not retriever.search("item3")[0].fell_back
    server.fault, server.requests = lambda inputs: error(503), []
    hits = retriever.search("topic3 note")
    expected = retriever.search("topic3 note", mode="sparse")
    assert [hit.id for hit in hits] == [hit.id for hit in expected]
    assert all(hit.fell_back for hit in hits)
    assert not expected[0].fell_back
    assert "Searching by keywords alone" in caplog.text
    assert retriever.context("item3").sources[0].fell_back
    assert retriever.search_many(["item3", "item4"], diversity=0.5)[1][0].fell_back
    assert "keywords alone" in str(retriever.explain("item3", hits[0].id))
    assert len(server.requests) == 2  # only the first search waited
    for needs_vector in [
        {"mode": "dense"},
        {"min_similarity": 0.5},
        {"weights": {"sparse": 0}},
        {"keyword_fallback": False},
    ]:
        with pytest.raises(EndpointDown):
            retriever.search("item3", **needs_vector)
    server.fail_next()
    later = encoders.time.monotonic() + encoders.BACKOFF_SECONDS
    monkeypatch.setattr(encoders.time, "monotonic", lambda: later)
    assert not retriever.search("item3")[0].fell_back


@pytest.mark.parametrize("embedded", [0, 10])
def test_diversity_does_without_pending_vectors_while_the_server_is_down(server, embedded):
    retriever = built(texts=TEXTS[:embedded], keyword_fallback=True)
    retriever.add(TEXTS[:20], wait=False)
    server.fault, server.requests = lambda inputs: error(503), []
    for _ in range(2):
        hits = retriever.search("item13", k=5, diversity=0.5)
        assert (hits[0].text, len(hits)) == (TEXTS[13], 5)
    assert len(server.requests) == 2  # only the first search waited
    with pytest.raises(EndpointDown):
        retriever.search("item13", diversity=0.5, keyword_fallback=False)


def test_a_wrong_key_is_no_reason_to_fall_back(server):
    retriever = built(keyword_fallback=True)
    server.fail_next(error(401))
    with pytest.raises(ModelError, match="check OPENAI_API_KEY"):
        retriever.search("item3")


def test_the_command_indexes_searches_and_falls_back(server, tmp_path, capsys):
    (tmp_path / "note.txt").write_text(TEXTS[3])
    index = ["--index", str(tmp_path / "kb")]

    def search():
        capsys.readouterr()
        status = run(["search", "item3", "--json", *index])
        output = capsys.readouterr()
        return output.err if status else json.loads(output.out)[0]

    assert run(["index", str(tmp_path / "note.txt"), "--model", MODEL, *index]) == 0
    assert search()["legs"].keys() == {"sparse", "dense"}
    server.fault = lambda inputs: error(503)
    assert "status 503" in search()
    assert run(["configure", "--keyword-fallback", *index]) == 0
    assert search()["fell_back"] is True


def test_the_command_does_not_ask_for_an_encoder_that_it_cannot_take(tmp_path, capsys):
    built(tmp_path, model=WordEncoder())
    search = ["search", "item3", "--index", str(tmp_path)]
    assert run(search) == 1
    assert "--mode sparse" in capsys.readouterr().err
    assert run([*search, "--mode", "sparse"]) == 0


async def test_mcp_says_that_the_server_is_down_or_that_it_fell_back(server):
    retriever = built()
    async with Client(mcp_server(retriever)) as client:

        async def call(tool):
            return await client.call_tool(tool, {"query": "item3"})

        assert "fell_back" not in (await call("search")).structured_content
        server.fault = lambda inputs: error(503)
        assert "status 503" in (await call("search")).content[0].text
        retriever.configure(keyword_fallback=True)
        for tool in ("search", "context"):
            assert (await call(tool)).structured_content["fell_back"]
