"""What real clients and proxies send, and what one caller can do to the others."""

import asyncio
import http.client
import itertools
import json
import logging
import socket
import threading
import time
from contextlib import ExitStack, closing, suppress
from functools import partial
from types import SimpleNamespace

import pytest
from test_service import ACME, BOLT, READER, RESET, TOKENS, WRITER, Remote, eventually, running

from hybrid_retriever.service import app, connections, scheduler
from hybrid_retriever.service.scheduler import Scheduler

H2C = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAA\r\n"
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


@pytest.fixture(scope="module")
def service():
    with running(tokens=TOKENS, path_prefix="/kb") as service:
        yield service


def request(path, body, token=READER, extra=""):
    data = json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\n{extra}"
    size = f"Content-Length: {len(data)}\r\n"
    return f"{head}Content-Type: application/json\r\n{size}\r\n{data}".encode()


def connect(service, sent=b""):
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.settimeout(60)
    client.connect(("127.0.0.1", service.port))
    client.sendall(sent)
    return client


def reply_to(client, method="POST"):
    with closing(http.client.HTTPResponse(client, method=method)) as reply:
        reply.begin()
        return reply.status, reply.read(), reply.headers


def read_to_end(client):
    received = bytearray()
    with suppress(ConnectionError):
        while part := client.recv(65_536):
            received += part
    return received


@pytest.mark.parametrize("offer", [H2C, "Connection: upgrade\r\nUpgrade: websocket\r\n"])
def test_an_offer_to_upgrade_is_ignored(service, offer):
    whole, expected = request("/search", RESET, extra=offer), service.ok("/search", RESET, READER)
    head, body = whole.split(b"Content-Length")[0], json.dumps(RESET).encode()
    chunked = head + b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)
    with connect(service) as client:
        for pieces in ([whole], [chunked], [whole[: -len(body)], body]):
            for piece in pieces:
                client.sendall(piece)
                service.ok("/health")  # by now that piece has been read
            assert json.loads(reply_to(client)[1]) == expected


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("GET /health HTTP/1.0", 200),
        ("GET /health HTTP/1.1", 200),
        ("HEAD /health HTTP/1.0", 200),
        ("OPTIONS /kb/health HTTP/1.0", 200),
        ("GET /openapi.json HTTP/1.0", 421),
        ("CONNECT localhost:80 HTTP/1.1", 400),
    ],
)
def test_only_a_health_check_needs_no_host(service, line, status):
    with connect(service, f"{line}\r\n\r\n".encode()) as client:
        assert reply_to(client, line.split()[0])[0] == status


def test_without_tokens_a_request_as_nginx_sends_it_by_default_is_refused():
    with running() as service:
        for sent, status in [(request("/search", RESET), 403), (HEALTH, 200)]:
            with connect(service, sent.replace(b"HTTP/1.1", b"HTTP/1.0")) as client:
                assert reply_to(client)[0] == status


def test_a_prefix_and_a_last_slash_change_nothing(service):
    expected = service.ok("/search", RESET, ACME)
    for path in ("/kb/search", "/search/", "/kb/search/"):
        assert service.ok(path, RESET, ACME) == expected
    assert service.send("/kbsearch", RESET, ACME)[0] == 404
    assert service.send("/kb/delete/", {"ids": ["a1"]}, ACME)[0] == 403
    assert service.send("/kb//metrics/", token=ACME)[0] == 403
    assert service.send("/kb/mcp/", token=ACME)[0] == 405
    assert service.ok("/kb/openapi.json")["servers"] == [{"url": "/kb"}]


def test_a_lone_string_and_null_mean_what_they_do_in_python(service):
    nulls = dict.fromkeys(["k", "mode", "typos", "filter", "boost", "phrasings", "rerank"])
    reply = service.ok("/search", {**RESET, **nulls, "phrases": "the router"}, READER)
    assert [hit["id"] for hit in reply["hits"]] == ["a1"]
    assert service.send("/search", {**RESET, "phrases": "x" * 10_001}, READER)[0] == 422
    assert len(service.ok("/search", {**RESET, "k": 2.0}, READER)["hits"]) == 2
    assert service.send("/search", {**RESET, "k": 2.5}, READER)[0] == 422
    assert service.send("/search", {"query": None}, READER)[0] == 422


@pytest.mark.parametrize("unset", [None, ""])
def test_an_empty_argument_of_a_tool_has_its_default(service, unset):
    def call(name, **arguments):
        message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call"}
        message["params"] = {"name": name, "arguments": arguments}
        return service.ok("/mcp/", message, ACME, accept="application/json, text/event-stream")

    needed = {"query": "reset", "pattern": "Reset", "id": "a1"}
    listing = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
    tools = service.ok("/mcp", listing, ACME, accept="application/json, text/event-stream")
    for tool in tools["result"]["tools"]:
        name, names = tool["name"], tool["inputSchema"]["properties"]
        expected = call(name, **{each: needed[each] for each in names if each in needed})
        assert not expected["result"]["isError"]
        assert call(name, **{each: needed.get(each, unset) for each in names}) == expected
    assert call("search", query=None)["result"]["isError"]


def test_only_so_many_pipelined_requests_are_taken(service, caplog):
    connect(service, request("/search", RESET) * 5).close()
    with connect(service, HEALTH * 100) as client:
        assert read_to_end(client).count(b"200 OK") == connections.MOST_PIPELINED + 1
    eventually(lambda: not service.scheduler.open)
    assert not caplog.messages


@pytest.mark.parametrize("sent", [b"", b"GET /hea", request("/search", RESET)[:-1]])
def test_a_client_that_stalls_is_cut_off_and_one_at_rest_is_not(service, sent, monkeypatch):
    monkeypatch.setattr(connections, "STALL_SECONDS", 0.1)
    with connect(service, HEALTH) as resting:
        reply_to(resting)
        with connect(service, sent) as stalled:
            assert not read_to_end(stalled)
        resting.sendall(HEALTH)
        assert reply_to(resting)[0] == 200


def test_idle_connections_make_room_and_spare_another_callers(service, monkeypatch):
    monkeypatch.setattr(connections, "MOST_CONNECTIONS", 10)
    with ExitStack() as stack:
        kept = stack.enter_context(connect(service, request("/search", RESET, ACME)))
        reply_to(kept)
        for _ in range(30):
            stack.enter_context(connect(service))
        for _ in range(30):
            reply_to(stack.enter_context(connect(service, request("/search", RESET, BOLT))))
        assert len(service.connections) <= 10
        service.ok("/health")
        kept.sendall(HEALTH)
        assert reply_to(kept)[0] == 200


def test_unread_answers_are_bounded_in_bytes_and_time(monkeypatch):
    monkeypatch.setattr(connections, "UNREAD_BYTES", 30_000_000)
    book = {"text": "Oak.", "metadata": {"tenant": "acme", "notes": "x" * 9_000_000}}
    with running(tokens=TOKENS) as service, ExitStack() as stack:
        service.retriever.add([{"id": "book", **book}])

        def ask(token):
            client = stack.enter_context(connect(service, request("/get", {"id": "book"}, token)))
            client.recv(1, socket.MSG_PEEK)
            return client

        slow, first, *_ = map(ask, [READER, *[ACME] * 8])
        assert len(read_to_end(first)) < 9_000_000 < len(reply_to(slow)[1])
        monkeypatch.setattr(connections, "STALL_SECONDS", 0.1)
        stack.close()
        ask(ACME)
        eventually(lambda: not service.connections)


@pytest.mark.parametrize("history", [[], [" " * 10_000] * 90], ids=["small", "large"])
def test_a_token_holds_half_the_queue_and_its_abandoned_requests_never_run(history, monkeypatch):
    monkeypatch.setattr(scheduler, "MOST_REQUESTS", 12)
    monkeypatch.setattr(app, "WAITING_THREADS", 2)
    model, go, begun = Remote(), threading.Event(), []
    with running(model, TOKENS) as service, ExitStack() as stack:
        stack.callback(go.set)
        model.hook = lambda: (begun.append(1), go.wait(60))
        asked = (request("/search", {"query": f"q{n}", "history": history}, ACME) for n in range(6))
        clients = [stack.enter_context(connect(service, each)) for each in asked]
        eventually(lambda: service.scheduler.open == 6 and len(begun) == 2)
        assert service.send("/search", RESET, ACME)[0] == 503
        assert service.ok("/search", {**RESET, "mode": "sparse"}, BOLT)["hits"]
        for client in clients:
            client.close()
        eventually(lambda: service.scheduler.open == 2)
        go.set()
        eventually(lambda: not service.scheduler.open)
        assert len(begun) == 2


@pytest.mark.parametrize(("costly_seconds", "at_once"), [(1e9, 3), (-1, 1)])
async def test_callers_take_turns_and_a_costly_one_gets_fewer_threads(
    costly_seconds, at_once, monkeypatch
):
    monkeypatch.setattr(scheduler, "COSTLY_SECONDS", costly_seconds)
    turns, begun, go = Scheduler(6), [], asyncio.Event()

    async def call(caller):
        with turns.place(caller, is_only_caller=False):
            async with turns.turn(caller, asyncio.Event()):
                begun.append(caller)
                await go.wait()

    go.set()
    await asyncio.gather(call("b"), call("a"))
    begun.clear()
    go.clear()
    calls = asyncio.gather(*map(call, "a" * 20 + "bbb"))
    await asyncio.sleep(0)
    assert begun == [*"a" * at_once, *"b" * at_once]
    go.set()
    await calls
    assert len(begun) == 23 and "b" not in begun[12:]


async def test_a_caller_with_a_backlog_rests_while_a_light_caller_runs(monkeypatch):
    monkeypatch.setattr(scheduler, "COSTLY_SECONDS", 1000)
    monkeypatch.setattr(time, "process_time", itertools.count(step=500).__next__)
    turns, begun, done = Scheduler(2), [], {name: asyncio.Event() for name in "ab"}

    async def call(caller):
        with turns.place(caller, is_only_caller=False):
            async with turns.turn(caller, asyncio.Event()):
                begun.append(caller)
                await done[caller].wait()

    light, first, *backlog = (asyncio.create_task(call(each)) for each in "baaa")
    await asyncio.sleep(0)
    done["a"].set()
    await first
    await asyncio.sleep(0)
    assert begun == [*"ba"]
    for task in (light, *backlog):
        task.cancel()


@pytest.mark.parametrize(
    ("path", "body"),
    [("/search", {**RESET, "filter": {"new": 1}}), ("/ids", {}), ("/grep", {"pattern": "Reset"})],
)
def test_a_costly_request_gives_way_to_another_callers_quick_one(path, body, monkeypatch):
    monkeypatch.setattr(scheduler, "COSTLY_SECONDS", 60)
    model, arrived, go, waits = Remote(), threading.Event(), threading.Event(), threading.Event()
    monkeypatch.setattr(Scheduler, "_is_costly", lambda _, caller: caller == "heavy")
    clock = {name: getattr(time, name) for name in ("monotonic", "process_time")}
    monkeypatch.setattr(scheduler, "time", SimpleNamespace(**clock, sleep=lambda _: waits.set()))
    tokens = json.dumps([{"token": ACME, "name": "heavy"}, {"token": BOLT}])
    with running(model, tokens) as service, ExitStack() as stack:
        stack.callback(go.set)
        expected = service.ok(path, body, ACME)
        assert not waits.is_set()
        model.hook = lambda: (arrived.set(), go.wait(60))
        stack.enter_context(connect(service, request("/search", {"query": "q"}, BOLT)))
        assert arrived.wait(60)
        costly = stack.enter_context(connect(service, request(path, body, ACME)))
        assert waits.wait(60)
        go.set()
        assert json.loads(reply_to(costly)[1]) == expected


async def test_a_request_that_a_costly_one_delayed_is_not_taken_for_costly(monkeypatch):
    monkeypatch.setattr(time, "process_time", itertools.count().__next__)
    turns = Scheduler(3)
    async with turns.turn("cause", asyncio.Event()), turns.turn("victim", asyncio.Event()):
        pass
    assert turns._is_costly("cause") and not turns._is_costly("victim")


@pytest.mark.parametrize(
    "turn", [Scheduler.turn_to_write, partial(Scheduler.turn_to_upload, size=100_000)]
)
async def test_writes_and_uploads_are_limited_only_while_another_is_active(turn, monkeypatch):
    monkeypatch.setattr(scheduler, "MOST_UPLOADS", 1)
    turns, begun, go = Scheduler(3), [], asyncio.Event()

    async def write(caller):
        with turns.place(caller, is_only_caller=False):
            async with turn(turns, caller):
                begun.append(caller)
                await go.wait()

    calls = asyncio.gather(*map(write, "aabbb"))
    await asyncio.sleep(0)
    assert begun == [*"aab"]
    go.set()
    await calls
    assert begun == [*"aabbb"]


def test_a_large_body_takes_several_places(monkeypatch):
    monkeypatch.setattr(scheduler, "MOST_REQUESTS", 32)
    head = request("/add", {}, WRITER).replace(b"Length: 2", b"Length: 16000000")
    with running(tokens=TOKENS, writable=True) as service, connect(service, head):
        eventually(lambda: service.scheduler.open)
        assert service.send("/search", RESET, WRITER)[0] == 503
        assert service.ok("/search", RESET, ACME)["hits"]


def test_a_body_of_many_mistakes_gets_its_first_or_their_count():
    with running(writable=True) as service:
        reply = service.send("/add", {"documents": [{"txt": "a"}] * 5000})[1]
        assert reply["error"] == "documents.0.text: Field required; documents.0.txt: unknown field"
        reply = service.send("/search", RESET | dict.fromkeys(map(str, range(5000))))[1]
        assert reply["error"] == "5,000 fields are unknown or wrong"


def test_tokens_change_without_a_restart(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(app, "RELOAD_SECONDS", 0.01)
    file = tmp_path / "tokens.json"
    file.write_text(json.dumps([{"token": ACME}]))
    with running(tokens=file) as service:
        service.ok("/search", RESET, ACME)
        file.write_text(json.dumps([{"token": BOLT, "scope": {"tenant": "bolt"}}]))
        eventually(lambda: service.send("/search", RESET, ACME)[0] == 401)
        file.write_text(json.dumps([{"token": ACME}, {"token": BOLT, "scope": None}]))
        eventually(lambda: "token 2" in caplog.text)
        file.unlink()
        eventually(lambda: "tokens.json" in caplog.text)
        assert [hit["id"] for hit in service.ok("/search", RESET, BOLT)["hits"]] == ["b1"]
        assert service.send("/search", RESET, ACME)[0] == 401
    assert caplog.text.count("token 2") == 1 and BOLT not in caplog.text


@pytest.mark.parametrize(("level", "count"), [("off", 0), ("on", 3), ("text", 3)])
def test_the_log_has_a_line_with_each_answers_id(level, count, caplog):
    caplog.set_level(logging.INFO, "hybrid_retriever.requests")
    asked = [
        request("/search", RESET, ACME, "X-Request-Id: mine-1\r\n"),
        request("/search", RESET, BOLT, "X-Request-Id: not an id\r\n"),
        request("/secret?secret", RESET, ACME),
    ]
    tokens = json.dumps([{"token": ACME, "name": "acme"}])
    with running(tokens=tokens, log_requests=level) as service, connect(service) as client:
        ids = [client.sendall(each) or reply_to(client)[2]["X-Request-Id"] for each in asked]
    assert ids[0] == "mine-1" and len(set(ids)) == 3 and " " not in ids[1]
    lines = list(map(json.loads, caplog.messages))
    expected = zip(ids, ["acme", None, "acme"], [200, 401, 404], strict=True)
    assert [(each["id"], each["caller"], each["status"]) for each in lines] == [*expected][:count]
    assert ("secret" in caplog.text) == (level == "text") and ACME not in caplog.text
