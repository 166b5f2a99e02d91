"""The service on loopback: in a thread for most cases, and as the command for its life cycle."""

import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from datetime import date

import httpx2
import jsonschema
import pytest
import spellchecker
import uvicorn
from conftest import WordEncoder
from embeddings_server import EmbeddingsServer, error
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from prometheus_client.parser import text_string_to_metric_families

from hybrid_retriever import HybridRetriever
from hybrid_retriever.cli import run
from hybrid_retriever.documents import AddResult
from hybrid_retriever.errors import InputError, ModelError
from hybrid_retriever.plain import plain
from hybrid_retriever.readers import read
from hybrid_retriever.search import query_rewriting
from hybrid_retriever.service import middleware, scheduler, serve
from hybrid_retriever.service.app import service_app
from hybrid_retriever.service.background_sync import BackgroundSync
from hybrid_retriever.service.connections import LimitedConnection
from hybrid_retriever.service.metrics import ServiceMetrics
from hybrid_retriever.service.tokens import Callers
from hybrid_retriever.sync import sync

ACME, BOLT, READER, WRITER = (f"{name}-0123456789abcdef" for name in ("a", "b", "r", "w"))
TOKENS = json.dumps(
    [
        {"token": ACME, "scope": {"tenant": "acme"}},
        {"token": BOLT, "scope": {"tenant": "bolt"}},
        {"token": READER},
        {"token": WRITER, "write": True},
    ]
)
NOTES = [
    {
        "id": "a1",
        "text": "Reset the router.",
        "metadata": {"tenant": "acme", "on": date(2024, 5, 1), "source": "a.md"},
    },
    {"id": "a2", "text": "Reset the password.", "metadata": {"tenant": "acme"}},
    {"id": "b1", "text": "Reset the secret vault.", "metadata": {"tenant": "bolt", "merger": 1}},
]
RESET = {"query": "reset the secret router"}


class Remote(WordEncoder):
    """Its queries first run `hook`, as if they went over a network."""

    def hook(self):
        pass

    def encode_queries(self, texts):
        self.hook()
        return super().encode_queries(texts)


class Running:
    def __init__(self, port, retriever=None):
        self.port, self.retriever = port, retriever

    def send(self, path, body=None, token=None, **headers):
        headers = {"content-type": "application/json"} | {
            name.replace("_", "-"): value for name, value in headers.items()
        }
        if token:
            headers["authorization"] = f"Bearer {token}"
        content = json.dumps(body) if isinstance(body, dict) else body
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request("GET" if body is None else "POST", path, content, headers)
            reply = connection.getresponse()
            text = reply.read().decode()
        return reply.status, text if (path, reply.status) == ("/metrics", 200) else json.loads(text)

    def ok(self, *arguments, **options):
        status, reply = self.send(*arguments, **options)
        assert status == 200, reply
        return reply


@contextmanager
def running(model=None, tokens=None, writable=False, hosts=(), rerank=False, **options):
    with HybridRetriever(model=model) as retriever, socket.create_server(("127.0.0.1", 0)) as port:
        retriever.add(NOTES)
        callers = Callers(retriever, tokens, writable)
        app = service_app(retriever, callers, hosts, rerank, ServiceMetrics(), **options)
        server = uvicorn.Server(
            uvicorn.Config(app, http=LimitedConnection, log_config=None, ws="none")
        )
        thread = threading.Thread(target=server.run, args=[[port]])
        service = Running(port.getsockname()[1], retriever)
        service.scheduler, service.connections = app.scheduler, server.server_state.connections
        thread.start()
        try:
            yield service
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def local():
    with running(WordEncoder()) as service:
        yield service


@pytest.fixture(scope="module")
def guarded():
    def shortest_first(query, texts):
        return [-len(text) for text in texts]

    with running(WordEncoder(), TOKENS, True, None, shortest_first) as service:
        yield service


def eventually(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.02)
    pytest.fail("it never happened")


@pytest.mark.parametrize(
    ("call", "body"),
    [
        ("search", {**RESET, "k": 2, "mode": "sparse", "phrases": ["reset the"]}),
        ("search", {"query": "pasword", "filter": {"tenant": "acme"}, "diversity": 0.3}),
        ("context", {**RESET, "max_tokens": 50, "neighbours": 1}),
        ("explain", {**RESET, "id": "a1"}),
        ("explain", {**RESET, "id": "a1", "passage": "the router"}),
        ("explain", {**RESET, "id": "missing"}),
        ("get", {"id": "a1"}),
        ("ids", {"prefix": "a"}),
        ("grep", {"pattern": "^re.et", "regex": True, "ignore_case": True, "limit": 2}),
        ("excerpt", {"link": "a1#L1"}),
        ("outline", {"id": "a1"}),
    ],
)
def test_answers_are_the_librarys_and_fit_the_schema(local, call, body):
    expected = plain(getattr(local.retriever, call)(**body))
    reply = local.ok(f"/{call}", body)
    key = {"search": "hits", "ids": "ids", "outline": "sections"}.get(call)
    assert reply == ({key: expected} if key else expected)
    schema = local.ok("/openapi.json")
    declared = schema["paths"][f"/{call}"]["post"]["responses"]["200"]["content"]
    jsonschema.validate(reply, schema | declared["application/json"]["schema"])


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/search", {**RESET, "filters": {"a": 1}}, 422, "filters: unknown field"),
        ("/search", {**RESET, "k": 101}, 422, "100"),
        ("/search", {**RESET, "k": "3"}, 422, "integer"),
        ("/search", {"query": "x" * 10_001}, 422, "10000"),
        ("/search", {"query": "\ud800"}, 422, "query"),
        ("/search", {**RESET, "filter": {"a": {"$like\ud800": 1}}}, 422, "$like"),
        ("/search", {**RESET, "filter": {"$or": [{"a": 1}] * 101}}, 422, "100 tests"),
        ("/search", {**RESET, "filter": {"a" + "_" * n: 1 for n in range(5)}}, 422, "4 ways"),
        ("/search", {**RESET, "rerank": "some/model"}, 422, "boolean"),
        ("/search", {**RESET, "rerank": True}, 422, "--rerank"),
        ("/context", {**RESET, "max_tokens": 16_001}, 422, "16000"),
        ("/search", "{", 422, "not valid JSON"),
        ("/search", "[" * 100_000, 400, "body"),
        ("/search", None, 405, "Not Allowed"),
        ("/get", {"id": "missing"}, 404, "no document"),
        ("/get", {"id": True}, 422, "id: "),
        ("/get", {"id": 1.5}, 422, "id: "),
        ("/add", {"documents": []}, 403, "--writable"),
        ("/delete", {"ids": ["a1"]}, 403, "--writable"),
        ("/docs", None, 404, "Not Found"),
        ("/redoc", None, 404, "Not Found"),
    ],
    ids=lambda value: f"{value!r:.30}",
)
def test_mistakes_are_explained_in_json(local, path, body, status, words):
    found, reply = local.send(path, body)
    assert found == status and words in reply["error"]


@pytest.mark.parametrize("path", ["/search", "/mcp"])
def test_a_page_of_another_site_gets_nothing(local, path):
    for host in ("other.test", "localhost.other.test", "localhost@other.test", ""):
        assert local.send(path, RESET, host=host)[0] == 421
    for origin in ("http://other.test", "null"):
        assert local.send(path, RESET, origin=origin)[0] == 403
    for kind in ("text/plain", "text/plain; application/json", "multipart/form-data", ""):
        assert local.send(path, RESET, content_type=kind)[0] == 415
    local.ok("/search", RESET, host="LOCALHOST:80", origin="http://[::1]:5173")


@pytest.mark.parametrize(
    "header",
    [
        *("Forwarded", "Via", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto"),
        *("X-Real-IP", "X-Client-IP", "True-Client-IP", "CF-Connecting-IP", "Fly-Client-IP"),
        *("X-Original-URL", "X-Envoy-External-Address", "Tailscale-User-Login", "CDN-Loop"),
    ],
)
def test_a_proxy_is_served_only_with_tokens(local, guarded, header):
    for path, body in [
        ("/search", RESET),
        ("/get", {"id": "a1"}),
        ("/mcp", {}),
        ("/metrics", None),
    ]:
        status, reply = local.send(path, body, **{header: "127.0.0.1"})
        assert status == 403 and "needs tokens" in reply["error"]
    assert guarded.ok("/search", RESET, READER, **{header: "192.0.2.1"})["hits"]


def test_the_headers_of_a_direct_client_do_not_pass_for_a_proxys(local):
    names = "User-Agent X-Request-Id Traceparent Sec-Fetch-Mode Mcp-Protocol-Version X-Client-Id"
    assert local.ok("/search", RESET, **dict.fromkeys(names.split(), "1"))["hits"]


@pytest.mark.parametrize("path", ["/search", "/mcp"])
def test_bodies_are_limited(local, path, monkeypatch):
    monkeypatch.setattr(middleware, "BODY_SECONDS", 0.2)
    assert local.send(path, b"", content_length="1000001")[0] == 413
    assert local.send(path, b"{", content_length="2")[0] == 408
    monkeypatch.undo()
    assert local.send(path, iter([b" " * 100_000] * 11))[0] == 413
    local.ok("/search", iter([b" " * 100_000] * 9 + [json.dumps(RESET).encode()]))


@pytest.mark.parametrize("trailer", [b"", b"Transfer-Encoding: chunked\r\n\r\n0\r\n"])
def test_endless_headers_are_cut_off(local, trailer):
    with socket.create_connection(("127.0.0.1", local.port), timeout=60) as connection:
        head = b"POST /search HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        connection.sendall(head + trailer + b"Filler: ")
        with pytest.raises(ConnectionError):
            for _ in range(1000):
                connection.sendall(b"x" * 65_536)
    assert local.ok("/search", RESET)["hits"]


def test_all_but_health_and_the_schema_need_a_token(guarded):
    for path in ("/search", "/context", "/explain", "/get", "/add", "/delete", "/mcp", "/metrics"):
        for token in (None, ACME[:-1], ACME + "0", "é"):
            assert guarded.send(path, None if path == "/metrics" else RESET, token)[0] == 401
    assert guarded.send("/search", RESET, authorization=f"Basic {ACME}")[0] == 401
    assert guarded.ok("/health", host="kb.test") == {"status": "ok"}
    assert guarded.ok("/openapi.json")["security"] == [{"token": []}]


def test_a_token_sees_an_index_of_its_own_documents(guarded):
    widening = {"$or": [{"tenant": "bolt"}, {"merger": {"$ne": 2}}]}
    with running(WordEncoder()) as alone:
        alone.retriever.delete("b1")
        for path, body in [
            ("/search", RESET),
            ("/search", {"query": "vaultt", "filter": widening}),
            ("/context", RESET),
            ("/explain", {**RESET, "id": "b1"}),
            ("/get", {"id": "b1"}),
            ("/ids", {"prefix": "b"}),
            ("/grep", {"pattern": "Reset", "filter": widening}),
            ("/outline", {"id": "b1"}),
            ("/excerpt", {"link": "b1#L9"}),
        ]:
            assert guarded.send(path, body, ACME) == alone.send(path, body)
    assert guarded.ok("/search", {**RESET, "filter": widening}, ACME)["unknown_keys"] == ["merger"]
    assert "unknown_keys" not in guarded.ok("/search", {**RESET, "filter": widening}, BOLT)


def test_add_names_what_a_hosted_model_refuses(guarded, monkeypatch):
    result = AddResult(1).with_details(refused={"c1": "status 400"})
    monkeypatch.setattr(guarded.retriever, "add", lambda documents: result)
    reply = guarded.ok("/add", {"documents": [{"id": "c1", "text": "Kiln"}]}, WRITER)
    assert reply == {"added": 1, "updated": 0, "unchanged": 0, "refused": {"c1": "status 400"}}


def test_only_a_writer_writes(guarded):
    new = {"documents": [{"id": "c1", "text": "Kiln " + " " * 1_100_000}]}
    for token in (ACME, READER):
        assert guarded.send("/add", {"documents": [{"id": "b1", "text": "x"}]}, token)[0] == 403
        assert guarded.send("/delete", {"ids": ["a1"]}, token)[0] == 403
    assert guarded.ok("/add", new, WRITER) == {"added": 1, "updated": 0, "unchanged": 0}
    assert guarded.ok("/search", {"query": "kiln"}, READER)["hits"][0]["id"] == "c1"
    for body in ({}, {"filter": {}}, {"filter": {"tennant": {"$ne": "acme"}}}):
        assert guarded.send("/delete", body, WRITER)[0] == 422
    assert guarded.ok("/delete", {"ids": ["c1"]}, WRITER) == {"deleted": 1}
    assert len(guarded.retriever) == len(NOTES)
    assert not Callers(guarded.retriever, TOKENS, False).identify(f"Bearer {WRITER}").may_write


def test_a_write_that_a_sync_would_undo_is_refused(tmp_path):
    (tmp_path / "a.md").write_text("Otters.")
    with running(writable=True) as service:
        sync(service.retriever, tmp_path / "a.md", metadata={"tenant": "acme"})
        for path, body in [
            ("/delete", {"ids": ["a1", "a.md"]}),
            ("/delete", {"filter": {"tenant": "acme"}}),
            ("/add", {"documents": [{"text": "Kiln"}, {"id": "a.md", "text": "Voles."}]}),
        ]:
            status, reply = service.send(path, body)
            assert status == 422 and "comes from the file a.md" in reply["error"]
        assert (len(service.retriever), service.retriever.get("a.md").text) == (4, "Otters.")
        assert service.ok("/delete", {"filter": {"tenant": "bolt"}}) == {"deleted": 1}


def test_a_correction_is_told_and_sparse_mode_makes_none_unless_asked(local):
    typo, corrected = {"query": "pasword"}, {"pasword": "password"}
    context = local.ok("/context", typo)
    assert context["corrections"] == corrected and '"pasword" to mean "password"' in context["text"]
    assert local.ok("/search", {**typo, "mode": "sparse"})["hits"] == []
    [hit] = local.ok("/search", {**typo, "mode": "sparse", "typos": True})["hits"]
    assert hit["corrections"] == corrected


def test_a_document_that_get_gave_can_be_added_again(tmp_path):
    (tmp_path / "a.md").write_text("Otters.")
    with running(writable=True) as service:
        service.retriever.add(read(tmp_path / "a.md"))
        documents = [service.ok("/get", {"id": id}) for id in ("a.md", "a2")]
        assert documents[0]["origin"]["path"] == "a.md"
        assert service.ok("/add", {"documents": documents})["added"] == 0
        assert [service.ok("/get", {"id": id}) for id in ("a.md", "a2")] == documents


def test_a_whole_number_is_an_id(guarded):
    guarded.ok("/add", {"documents": [{"id": 17, "text": "Kiln"}]}, WRITER)
    assert guarded.ok("/get", {"id": 17}, READER)["id"] == "17"
    assert guarded.ok("/delete", {"ids": [17]}, WRITER) == {"deleted": 1}
    jsonschema.validate({"id": 17}, guarded.ok("/openapi.json")["components"]["schemas"]["GetBody"])


def test_a_scope_is_served_through_a_token():
    with pytest.raises(InputError, match='a token a "scope"'):
        serve(HybridRetriever(model=None).scoped({"tenant": "acme"}))


def test_a_tenant_may_have_a_token_before_it_has_documents():
    retriever = HybridRetriever(model=None)
    retriever.add("A note of no tenant.")
    acme = Callers(retriever, TOKENS, writable=False).identify(f"Bearer {ACME}").reader
    assert list(acme.ids()) == []
    retriever.add(NOTES)
    assert list(acme.ids()) == ["a1", "a2"]


def test_metrics_time_each_stage_and_need_an_unscoped_token(guarded):
    def counts():
        text = guarded.ok("/metrics", token=READER)
        assert "private" not in text
        samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
        return {s.labels["stage"]: s.value for s in samples if "stage_seconds_count" in s.name}

    before = counts()
    guarded.send("/private", token=ACME)
    assert "rerank" in guarded.ok("/context", {**RESET, "rerank": True}, ACME)["sources"][0]["legs"]
    stages = "wording embedding sparse dense documents fusion rerank reading packing json".split()  # noqa: SIM905
    after = counts()
    assert {name: after[name] - before.get(name, 0) for name in after} == dict.fromkeys(stages, 1)
    assert guarded.send("/metrics", token=ACME)[0] == 403


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_mcp_keeps_each_token_in_its_scope(guarded, mode):
    url = f"http://127.0.0.1:{guarded.port}/mcp"
    for token, ids in [(ACME, {"a1", "a2"}), (BOLT, {"b1"})]:
        async with (
            httpx2.AsyncClient(
                headers={"Authorization": f"Bearer {token}"}, trust_env=False
            ) as web,
            Client(streamable_http_client(url, http_client=web), mode=mode) as client,
        ):
            hits = (await client.call_tool("search", RESET)).structured_content["hits"]
            assert {hit["id"] for hit in hits} == ids
            assert set((await client.call_tool("describe")).structured_content["examples"]) == ids
            assert (await client.call_tool("get", {"id": "b1"})).is_error == (token == ACME)


def test_overload_is_refused_while_health_answers(monkeypatch):
    monkeypatch.setattr(scheduler, "MOST_REQUESTS", 12)
    model, arrived, go = Remote(), threading.Semaphore(0), threading.Event()
    with running(model) as service, ThreadPoolExecutor(12) as pool:
        service.ok("/search", RESET)
        model.hook = lambda: (arrived.release(), go.wait(60))
        waiting = [pool.submit(service.ok, "/search", {"query": f"q{n}"}) for n in range(12)]
        try:
            assert all(arrived.acquire(timeout=30) for _ in waiting)  # all wait side by side
            assert [service.send(path, RESET)[0] for path in ("/search", "/mcp")] == [503, 503]
            service.ok("/health")
        finally:
            go.set()
        assert all(each.result()["hits"] for each in waiting)
        service.ok("/search", RESET)


def test_typos_that_arrive_together_load_one_dictionary(local, monkeypatch):
    loads, load = [], spellchecker.SpellChecker
    monkeypatch.setattr(spellchecker, "SpellChecker", lambda name: loads.append(name) or load(name))
    query_rewriting._dictionary.cache_clear()
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(local.ok, ["/search"] * 8, [{"query": "pasword"}] * 8))
    assert loads == ["en"] and all(each["hits"][0]["corrections"] for each in replies)


@pytest.mark.parametrize(("kind", "status"), [(ModelError, 502), (RuntimeError, 500)])
def test_a_faults_details_go_to_the_log_alone(kind, status, caplog):
    def fail():
        raise kind("/private/path")

    call = {"name": "search", "arguments": RESET}
    message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call}
    with running(model := Remote()) as service:
        model.hook = fail
        found, reply = service.send("/search", RESET)
        told = service.ok("/mcp", message, accept="application/json, text/event-stream")
        assert found == status and told["result"]["isError"]
        assert "private" not in reply["error"] + json.dumps(told)
        service.retriever.close()
        assert service.send("/health")[0] == 503
        assert f'path="/search",status="{status}"' in service.ok("/metrics")
    assert len([each for each in caplog.messages if "/private/path" in each]) == 2


@pytest.mark.parametrize(
    "tokens",
    [
        "",
        "[]",
        f'{{"{ACME}": {{}}}}',
        f'[{{"{ACME}": {{}}}}]',
        '[{"token": "short"}]',
        f'[{{"token": "{ACME}"}}, {{"token": "{ACME}"}}]',
        *(
            f'[{{"token": "{ACME}", {rest}}}]'
            for rest in [
                '"scopes": {"tenant": "acme"}',
                '"scope": null',
                '"scope": {}',
                '"scope": "acme"',
                '"scope": {"tennant": {"$ne": "bolt"}}',
                '"scope": {"tenant": "acme", "tenant": {"$exists": true}}',
                '"scope": {"tenant": "acme"}, "write": true',
                '"write": "false"',
            ]
        ),
    ],
)
def test_bad_tokens_refuse_to_start_and_are_not_shown(local, tokens):
    with pytest.raises(InputError, match="token") as raised:
        Callers(local.retriever, tokens, writable=True)
    assert ACME not in str(raised.value)


@pytest.mark.parametrize("options", [{"host": "0.0.0.0"}, {"allow_hosts": ["kb.test"]}])
def test_other_machines_are_never_served_without_tokens(local, options, monkeypatch):
    monkeypatch.delattr(socket, "create_server")
    with pytest.raises(InputError, match="needs tokens"):
        serve(local.retriever, **options)


def test_files_are_synced_while_the_model_hangs(tmp_path, monkeypatch, request, caplog):
    server, asked, answer = EmbeddingsServer(), threading.Event(), threading.Event()
    request.addfinalizer(server.stop)
    request.addfinalizer(answer.set)
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    (tmp_path / "gone.md").write_text("Otters.")
    (tmp_path / "moved.md").write_text("---\ntenant: acme\n---\nVoles.")
    retriever, metrics = HybridRetriever(model="openai:words", language="english"), ServiceMetrics()
    sync(retriever, tmp_path)

    def hang_and_fail(inputs):
        asked.set()
        answer.wait()
        return error(400, "no")

    def texts():
        return {hit.text for hit in retriever.search("otters voles mink", mode="sparse")}

    server.fault = hang_and_fail
    (tmp_path / "first.md").write_text("Beavers.")
    with BackgroundSync(retriever, 0.01, metrics):
        eventually(asked.is_set)
        (tmp_path / "gone.md").unlink()
        (tmp_path / "moved.md").write_text("---\ntenant: bolt\n---\nVoles.")
        (tmp_path / "second.md").write_text("Mink.")
        eventually(lambda: retriever.count({"tenant": "bolt"}))
        eventually(lambda: "Mink." in texts() and "Otters." not in texts())
        answer.set()
        eventually(lambda: metrics.registry.get_sample_value("hybrid_retriever_sync_failures"))
        server.fault = lambda inputs: None
        eventually(lambda: not retriever.pending())
    assert len([each for each in caplog.messages if each.startswith("Embedding failed")]) == 1


def test_a_failed_sync_is_logged_once_and_tried_again(tmp_path, caplog):
    (folder := tmp_path / "docs").mkdir()
    (folder / "a.txt").write_text("Otters.")
    retriever, metrics = HybridRetriever(model=WordEncoder()), ServiceMetrics()
    sync(retriever, folder)
    folder.rename(tmp_path / "away")

    def metric(name):
        return metrics.registry.get_sample_value(f"hybrid_retriever_{name}")

    with BackgroundSync(retriever, 0.01, metrics):
        eventually(lambda: metric("sync_failures") == 1)
        first = metric("last_sync_timestamp_seconds")
        eventually(lambda: metric("last_sync_timestamp_seconds") > first)
        (tmp_path / "away" / "b.txt").write_text("Beavers.")
        (tmp_path / "away").rename(folder)
        eventually(lambda: len(retriever) == 2 and not metric("sync_failures"))
        eventually(lambda: not retriever.pending())
    assert len([each for each in caplog.messages if "cannot be found" in each]) == 1


@pytest.mark.parametrize(("allow_deletes", "left"), [(False, 30), (True, 1)])
def test_a_background_sync_makes_a_large_deletion_only_if_allowed(tmp_path, allow_deletes, left):
    for number in range(30):
        (tmp_path / f"{number}.txt").write_text(f"Otter {number}.")
    retriever, metrics = HybridRetriever(model=None), ServiceMetrics()
    sync(retriever, tmp_path)
    for number in range(1, 30):
        (tmp_path / f"{number}.txt").unlink()
    last_sync = "hybrid_retriever_last_sync_timestamp_seconds"
    with BackgroundSync(retriever, 60, metrics, allow_deletes):
        eventually(lambda: metrics.registry.get_sample_value(last_sync))
    assert len(retriever) == left


def test_the_command_serves_syncs_and_ends_cleanly(tmp_path, capsys):
    (folder := tmp_path / "docs").mkdir()
    (folder / "a.md").write_text("# Otters\n\nThey hold hands.")
    index = ["--index", str(tmp_path / "kb")]
    assert run(["index", str(folder), *index, "--model", "none"]) == 0
    capsys.readouterr()
    assert run(["search", "otters", *index, "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    command = [sys.executable, "-m", "hybrid_retriever", "serve", *index, "--port", "0"]
    command += ["--sync-every", "0.1", "--allow-host", "kb.test"]
    environment = os.environ | {"HYBRID_RETRIEVER_TOKENS": json.dumps([{"token": READER}])}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            ready = next(line for line in process.stderr if line.startswith("Ready"))
            service = Running(int(re.fullmatch(r"Ready at http://127.0.0.1:(\d+)\n", ready)[1]))
            assert service.ok("/search", {"query": "otters"}, READER)["hits"] == printed
            assert service.send("/search", RESET)[0] == 401
            assert [service.send("/health", host=h)[0] for h in ("kb.test", "x.test")] == [200, 421]
            (folder / "b.md").write_text("Beavers build dams.")
            eventually(lambda: service.ok("/search", {"query": "dams"}, READER)["hits"])
        finally:
            process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0
        assert process.stderr.read() == "Synced: 1 added, 0 updated, 0 removed\n"


async def test_a_context_tells_programs_and_agents_whether_it_is_on_topic():
    async def through_mcp(service, body):
        async with Client(f"http://127.0.0.1:{service.port}/mcp") as client:
            return (await client.call_tool("context", body)).structured_content

    with running("english") as service:
        for query, is_covered in [("how do I reset my router?", True), ("best pizza", False)]:
            body = {"query": query, "min_on_topic": 0.5}
            for reply in (service.ok("/context", body), await through_mcp(service, body)):
                assert (reply["on_topic"] > 0.5) == bool(reply["text"]) == is_covered
