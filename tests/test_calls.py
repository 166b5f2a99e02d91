"""A search option or a reading call is declared once, and every interface then has it."""

import json
import subprocess
import sys
from typing import Annotated, NamedTuple

import jsonschema
import pytest
from starlette.testclient import TestClient

from hybrid_retriever import HybridRetriever, calls, cli
from hybrid_retriever.calls import Option
from hybrid_retriever.reader import Reader
from hybrid_retriever.service.app import service_app
from hybrid_retriever.service.metrics import ServiceMetrics
from hybrid_retriever.service.tokens import Callers

TOKEN = "acme-0123456789abcdef"
NOTES = [
    {"id": "a1", "text": "Reset the router.", "metadata": {"tenant": "acme"}},
    {"id": "a2", "text": "Reset the forgotten password.", "metadata": {"tenant": "acme"}},
    {"id": "b1", "text": "Reset the vault.", "metadata": {"tenant": "bolt"}},
]

# The options are read as the package is imported, so this needs a process of its own.
WITH_NEW_OPTION = """
import json, sys
from typing import Annotated
from hybrid_retriever import calls

option = calls.Option("Drop passages with fewer characters.", most=500)

class QueryOptions(calls.QueryOptions, total=False):
    min_length: Annotated[int | None, option]  # the one field
calls.QueryOptions = QueryOptions

from hybrid_retriever.search import pipeline

def select_hits(corpus, phrasings, request, fused, select=pipeline.select_hits):  # its use
    hits = select(corpus, phrasings, request, fused)
    return [hit for hit in hits if len(hit.text) >= (request.min_length or 0)]
pipeline.select_hits = select_hits

import pytest
from test_calls import HybridRetriever, cli, client_of

index = HybridRetriever(sys.argv[1])
scope, web = index.scoped({"tenant": "acme"}), client_of(index)
assert len(scope.search("reset")) == 2
assert [hit.id for hit in scope.search("reset", min_length=20)] == ["a2"]
with pytest.raises(ValueError, match="min_length must be a whole number from 0 to 500"):
    scope.search("reset", min_length=501)
for path, key in [("/search", "hits"), ("/context", "sources")]:
    reply = web.post(path, json={"query": "reset", "min_length": 20}).json()
    assert [hit["id"] for hit in reply[key]] == ["a2"]
    assert web.post(path, json={"query": "reset", "min_length": 501}).status_code == 422
assert cli.run(["search", "reset", "-i", sys.argv[1], "--min-length", "20", "--json"]) == 0
assert cli.run(["explain", "--help"]) == 0
"""


class Mention(NamedTuple):
    id: str
    start: int

    def __str__(self):
        return f"{self.id}:{self.start}"


def mentions(
    self,
    word: Annotated[str, Option("The word to look for.")],
    filter: calls.Where = None,
    ignore_case: Annotated[bool, Option("Match capitals too.")] = False,
    limit: Annotated[int, Option("The most documents.", least=1, most_served=50)] = 10,
    unlisted: object = None,
) -> list[Mention]:
    texts = {id: self.get(id).text for id in self.ids(filter)}
    starts = {id: (text.lower() if ignore_case else text).find(word) for id, text in texts.items()}
    return [Mention(id, start) for id, start in starts.items() if start >= 0][:limit]


def client_of(retriever):
    tokens = json.dumps([{"token": TOKEN, "scope": {"tenant": "acme"}}])
    app = service_app(retriever, Callers(retriever, tokens, False), None, False, ServiceMetrics())
    return TestClient(app, headers={"Authorization": f"Bearer {TOKEN}"})


@pytest.fixture
def index(tmp_path):
    with HybridRetriever(tmp_path, model=None) as retriever:
        retriever.add(NOTES)
        yield retriever


@pytest.fixture
def new_call(monkeypatch):
    monkeypatch.setattr(Reader, "mentions", mentions, raising=False)
    monkeypatch.setitem(calls.READING_CALLS, "mentions", calls.ReadingCall("Find a word."))


def test_a_new_option_is_one_field_and_the_code_that_uses_it(index, tmp_path, request):
    command = [sys.executable, "-c", WITH_NEW_OPTION, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, cwd=request.path.parent)
    assert done.returncode == 0, done.stderr
    hits, help = done.stdout.split("\n", 1)
    assert [hit["id"] for hit in json.loads(hits)] == ["a2"]
    assert "--min-length N Drop passages with fewer characters." in " ".join(help.split())


def test_a_new_call_gets_a_command(index, new_call, tmp_path, capsys):
    def run(*arguments, status=0):
        assert cli.run(arguments) == status
        return capsys.readouterr().out

    line = ["mentions", "reset", "-i", str(tmp_path), "--ignore-case"]
    assert run(*line, "--limit", "2") == "a1:0\na2:0\n"
    assert json.loads(run(*line, "-f", "tenant=bolt", "--json")) == [{"id": "b1", "start": 0}]
    run(*line, "--unlisted", "x", status=2)
    assert "mentions Find a word." in " ".join(run("--help").split())
    assert "The most documents. [default: 10]" in " ".join(run("mentions", "--help").split())


def test_a_new_call_gets_a_route_inside_the_tokens_scope(index, new_call):
    web, body = client_of(index), {"word": "the", "filter": {"team": {"$ne": "x"}}}
    reply = web.post("/mentions", json=body).json()
    found = [{"id": "a1", "start": 6}, {"id": "a2", "start": 6}]
    assert reply == {"mentions": found, "unknown_keys": ["team"]}
    schema = web.get("/openapi.json").json()
    jsonschema.validate(reply, schema | {"$ref": "#/components/schemas/MentionsReply"})
    for bad in ({}, {**body, "limit": 51}, {**body, "unlisted": 1}, {"word": "x" * 10_001}):
        assert web.post("/mentions", json=bad).status_code == 422
    assert web.post("/mentions", json=body, headers={"Authorization": ""}).status_code == 401


@pytest.mark.parametrize(("name", "answer"), [("ids", ["a1", "a2"]), ("count", 2)])
def test_an_existing_call_needs_only_its_entry(index, monkeypatch, name, answer):
    monkeypatch.setitem(calls.READING_CALLS, name, calls.ReadingCall("A summary."))
    assert client_of(index).post(f"/{name}", json={}).json() == {name: answer}
