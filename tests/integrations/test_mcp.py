import json
import logging
import subprocess
import sys
from datetime import date

import pytest
from conftest import WordEncoder
from mcp import Client, StdioServerParameters

from hybrid_retriever import HybridRetriever, HybridRetrieverError
from hybrid_retriever.cli import run
from hybrid_retriever.integrations.chunks import to_chunk
from hybrid_retriever.integrations.mcp import mcp_server
from hybrid_retriever.readers import read

ACME = {"tenant": "acme"}
NOTES = [
    {"id": "a1", "text": "Reset the router.", "metadata": {**ACME, "on": date(2024, 5, 1)}},
    {"id": "a2", "text": "Reset the password.", "metadata": {**ACME, "on": date(2023, 5, 1)}},
    {"id": "b1", "text": "Reset the secret vault.", "metadata": {"tenant": "bolt"}},
    {"id": "none", "text": "Reset the secret ledger."},
]


@pytest.fixture
def retriever():
    with HybridRetriever(model=WordEncoder()) as retriever:
        retriever.add(NOTES)
        yield retriever


async def call(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    assert not result.is_error, result.content
    return result.structured_content


async def refusal(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    assert result.is_error
    return result.content[0].text


async def test_the_command_serves_the_sdks_client(tmp_path):
    with HybridRetriever(tmp_path / "kb", model=None) as writer:
        writer.add(NOTES)
        main = "from hybrid_retriever.cli import main; main()"
        arguments = ["-c", main, "mcp", "--index", str(tmp_path / "kb"), "--filter", "tenant=acme"]
        async with Client(StdioServerParameters(command=sys.executable, args=arguments)) as client:
            tools = (await client.list_tools()).tools
            assert [tool.name for tool in tools] == ["search", "context", "get", "describe"]
            assert all(tool.annotations.read_only_hint for tool in tools)
            hits = (await call(client, "search", query="reset router"))["hits"]
            assert [hit["id"] for hit in hits] == ["a1", "a2"]
            assert hits[0]["metadata"] == {"tenant": "acme", "on": "2024-05-01"}
            context = await call(client, "context", query="router")
            assert context["text"] == writer.context("router", filter=ACME).text
            assert context["sources"] == [{"number": 1, "id": "a1", "start": 0, "end": 17}]
            assert (await call(client, "get", id="a1"))["text"] == "Reset the router."
            writer.add({"id": "a1", "text": "Moved.", "metadata": {"tenant": "bolt"}})
            assert await refusal(client, "get", id="a1") == await refusal(client, "get", id="zz")


def test_what_a_library_prints_stays_off_the_wire():
    program = """
from hybrid_retriever import HybridRetriever
from hybrid_retriever.integrations.mcp import mcp_server
class Noisy(HybridRetriever):
    def get(self, id):
        print("noise")
mcp_server(Noisy(model=None)).run()
"""
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}}
    hello["clientInfo"] = {"name": "test", "version": "1"}
    messages = [
        {"id": 1, "method": "initialize", "params": hello},
        {"method": "notifications/initialized"},
        {"id": 2, "method": "tools/call", "params": {"name": "get", "arguments": {"id": "x"}}},
    ]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-E", "-c", program], text=True, **pipes) as server:
        for message in messages:
            print(json.dumps({"jsonrpc": "2.0", **message}), file=server.stdin, flush=True)
            if "id" in message:
                assert json.loads(server.stdout.readline())["id"] == message["id"]
        rest, errors = server.communicate(timeout=60)
    assert (rest, server.returncode) == ("", 0)
    assert "noise" in errors


@pytest.mark.parametrize(
    ("filter", "expected"),
    [
        (None, {"a1", "a2"}),
        ({}, {"a1", "a2"}),
        ({"tenant": "bolt"}, set()),
        ({"$or": [{"tenant": "bolt"}, {"tenant": {"$exists": True}}]}, {"a1", "a2"}),
        ({"$not": ACME}, set()),
        ({"on": {"$gte": "2024-01-01"}}, {"a1"}),
    ],
)
async def test_a_call_can_only_narrow_the_fixed_filter(retriever, filter, expected):
    async with Client(mcp_server(retriever, ACME)) as client:
        for mode in ("hybrid", "sparse", "dense"):
            found = await call(client, "search", query="reset secret", filter=filter, mode=mode)
            assert {hit["id"] for hit in found["hits"]} == expected
        context = await call(client, "context", query="reset secret", filter=filter)
        assert {source["id"] for source in context["sources"]} == expected


async def test_hidden_documents_cannot_be_probed(retriever):
    async def answers():
        async with Client(mcp_server(retriever, ACME)) as client:
            query = "password router account 73914"
            return [await call(client, "search", query=query, mode=m) for m in ("hybrid", "sparse")]

    before = await answers()
    retriever.add({"text": "The router of account 73914.", "metadata": {"tenant": "bolt"}})
    assert await answers() == before and before[1]["hits"][0]["score"] > 0


async def test_a_hidden_id_looks_like_a_missing_one(retriever):
    async with Client(mcp_server(retriever, ACME)) as client:
        answers = [await client.call_tool("get", {"id": id}) for id in ("b1", "none", "missing")]
        assert answers[0].is_error
        assert answers[0] == answers[1] == answers[2]


async def test_mistakes_are_explained(retriever):
    async with Client(mcp_server(retriever)) as client:
        assert "'filters'" in await refusal(client, "search", query="x", filters=ACME)
        assert "$like" in await refusal(client, "context", query="x", filter={"a": {"$like": 1}})
        assert "50" in await refusal(client, "search", query="x", k=51)
        assert "16000" in await refusal(client, "context", query="x", max_tokens=10**6)
        assert "add" in await refusal(client, "add", text="x")
        hits = (await call(client, "search", query="vault"))["hits"]
        assert [hit["score"] for hit in hits] == [hit.score for hit in retriever.search("vault")]


async def test_answers_are_bounded_and_a_long_document_comes_in_parts(retriever):
    text = "lorem ipsum " * 4000
    large = {"text": text, "title": "t" * 9000, "metadata": {"blob": "x" * 50_000, "small": 1}}
    retriever.add({**large, "id": f"big{n}", "embedding": [1.0] * 32} for n in range(50))
    async with Client(mcp_server(retriever)) as client:
        found = await call(client, "search", query="lorem", k=50, mode="sparse")
        assert len(json.dumps(found)) < 62_000
        assert len(found["hits"]) + found["omitted_hits"] == 50
        hit = found["hits"][0]
        assert text[hit["start"] : hit["end"]] == hit["text"]
        assert (hit["metadata"], hit["omitted_metadata"]) == ({"small": 1}, 1)
        context = await call(client, "context", query="lorem", max_tokens=16_000)
        assert len(json.dumps(context)) < 100_000
        parts = [await call(client, "get", id="big0")]
        while parts[-1]["end"] < parts[-1]["length"]:
            parts.append(await call(client, "get", id="big0", start=parts[-1]["end"]))
        assert len(parts) == 3
        assert "".join(part["text"] for part in parts) == text


async def test_the_adapters_notes_are_not_shown(retriever):
    retriever.add(to_chunk("chunk", "text", {"tags": ["x"]}))
    async with Client(mcp_server(retriever)) as client:
        assert (await call(client, "get", id="chunk"))["metadata"] == {"tags": ["x"]}


@pytest.mark.parametrize("filter", [{}, {"tenant": {"$like": "a"}}])
def test_a_bad_fixed_filter_is_refused_before_serving(retriever, filter):
    with pytest.raises(HybridRetrieverError, match="filter"):
        mcp_server(retriever, filter)


@pytest.mark.parametrize("notes", [NOTES, []])
@pytest.mark.parametrize(
    "filter",
    [
        {"tennant": {"$ne": "bolt"}},
        {"tennant": {"$nin": ["bolt"]}},
        {"tennant": {"$exists": False}},
        {"tennant": {"$not": {"$gt": "b"}}},
        {"$or": [ACME, {"$not": {"tennant": "bolt"}}]},
    ],
)
def test_a_fixed_filter_may_not_deny_by_an_unknown_key(notes, filter):
    retriever = HybridRetriever(model=None)
    retriever.add(notes)
    with pytest.raises(HybridRetrieverError, match="'tennant'"):
        mcp_server(retriever, filter)


@pytest.mark.parametrize("filter", [{"team": "ops"}, {"$not": {"team": {"$ne": "ops"}}}])
async def test_a_fixed_filter_may_allow_by_a_key_that_is_yet_to_come(retriever, filter, caplog):
    async with Client(mcp_server(retriever, filter)) as client:
        assert "'team'" in caplog.text
        assert (await call(client, "describe"))["examples"] == []
        retriever.add({"id": "o1", "text": "On call.", "metadata": {"team": "ops"}})
        assert (await call(client, "describe"))["examples"] == ["o1"]


def test_the_command_refuses_a_filter_that_would_hide_nothing(tmp_path, capsys):
    HybridRetriever(tmp_path, model=None).add(NOTES)
    assert run(["mcp", "--index", str(tmp_path), "--filter", "tennant!=bolt"]) == 1
    assert "would hide nothing" in capsys.readouterr().err


def test_the_programs_logging_is_left_alone(retriever, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(logging.root, "handlers", [])
        mcp_server(retriever)
        assert logging.root.handlers == []


def test_a_mistyped_path_makes_no_folder(tmp_path, capsys):
    assert run(["mcp", "--index", str(tmp_path / "typo")]) == 1
    output = capsys.readouterr()
    assert (output.out, list(tmp_path.iterdir())) == ("", [])
    assert "no index" in output.err


def test_a_missing_extra_is_named(tmp_path, capsys, monkeypatch):
    monkeypatch.delitem(sys.modules, "hybrid_retriever.integrations.mcp")
    monkeypatch.setitem(sys.modules, "mcp.server.mcpserver", None)
    assert run(["mcp", "--index", str(tmp_path)]) == 1
    assert "hybrid-retriever[mcp]" in capsys.readouterr().err


async def test_a_tables_cells_filter_and_show_as_plain_values(tmp_path):
    rows = "id,text,Tenant,version,price,day\na,plan,12,3.10,$1.5,15/03/2024\nb,plan,13,,,\n"
    (tmp_path / "a.csv").write_text(rows)
    retriever = HybridRetriever(model=None)
    retriever.add(read(tmp_path / "a.csv"))
    async with Client(mcp_server(retriever, filter={"tenant": {"$ne": "13"}})) as client:
        shown = (await call(client, "get", id="a"))["metadata"]
        assert list(shown.values())[-4:] == [12, "3.10", 1.5, "2024-03-15"]
        assert "no document" in await refusal(client, "get", id="b")


async def test_describe_and_warnings_see_only_the_scope(retriever):
    retriever.add({"id": "b2", "text": "Reset.", "metadata": {"tenant": "bolt", "merger": "x"}})
    async with Client(mcp_server(retriever.scoped(ACME))) as client:
        assert await call(client, "describe") == {
            "documents": 2,
            "examples": ["a1", "a2"],
            "keys": [
                {
                    "key": "on",
                    "documents": 2,
                    "kinds": ["date"],
                    "values": ["2023-05-01", "2024-05-01"],
                },
                {"key": "tenant", "documents": 2, "kinds": ["string"], "values": ["acme"]},
            ],
            "omitted_keys": 0,
        }
        for tool in ("search", "context"):
            answer = await call(client, tool, query="reset", filter={"merger": {"$ne": "x"}})
            assert "no document has the metadata key 'merger'" in answer["warning"]
            assert "warning" not in await call(client, tool, query="reset", filter=ACME)


async def test_describe_is_bounded(retriever):
    retriever.add(
        {"text": "x", "title": "t" * 9000, "metadata": {f"key{k}": f"{n:99}" for k in range(300)}}
        for n in range(40)
    )
    async with Client(mcp_server(retriever)) as client:
        contents = await call(client, "describe")
    assert len(json.dumps(contents)) < 13_000
    assert len(contents["keys"]) + contents["omitted_keys"] == 302
    assert (contents["documents"], len(contents["examples"])) == (44, 10)


async def test_the_model_is_told_of_a_correction(retriever):
    async with Client(mcp_server(retriever)) as client:
        for tool in ("search", "context"):
            answer = await call(client, tool, query="pasword")
            assert answer["corrections"] == {"pasword": "password"}
            assert "corrections" not in await call(client, tool, query="password")
        assert '"pasword" to mean "password"' in answer["text"]
        assert (await call(client, "search", query="pasword", mode="sparse"))["hits"] == []
