import json
import logging
import re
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
from hybrid_retriever.sync import sync

TOOLS = "search grep list outline get context describe"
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
            assert [tool.name for tool in tools] == TOOLS.split()
            assert all(tool.annotations.read_only_hint for tool in tools)
            hits = (await call(client, "search", query="reset router"))["hits"]
            assert [hit["id"] for hit in hits] == ["a1", "a2"]
            assert hits[0] == {"id": "a1", "snippet": "Reset the router."}
            context = await call(client, "context", query="router")
            assert context["text"] == writer.context("router", filter=ACME).text
            assert context["sources"] == [{"number": 1, "id": "a1", "start": 0, "end": 17}]
            assert await call(client, "get", id="a1") == {
                "text": "Reset the router.",
                "metadata": {"tenant": "acme", "on": "2024-05-01"},
            }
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
    assert await answers() == before and before[1]["hits"]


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
        assert [hit["id"] for hit in hits] == [hit.id for hit in retriever.search("vault", 3)]


async def test_answers_are_bounded_and_a_long_document_comes_in_parts(retriever):
    text = "lorem ipsum " * 4000
    large = {"text": text, "title": "t" * 9000, "metadata": {"blob": "x" * 50_000, "small": 1}}
    retriever.add({**large, "id": f"big{n}", "embedding": [1.0] * 32} for n in range(50))
    async with Client(mcp_server(retriever)) as client:
        found = await call(client, "search", query="lorem", k=50, mode="sparse")
        assert len(json.dumps(found)) < 21_000
        assert len(found["hits"]) + int(found["more"].split()[0]) == 50
        context = await call(client, "context", query="lorem", max_tokens=16_000)
        assert len(json.dumps(context)) < 100_000
        lines = await call(client, "grep", pattern="ipsum")
        assert lines["total"] == 50 and len(json.dumps(lines)) < 21_000
        parts = [await call(client, "get", id="big0")]
        assert (parts[0]["metadata"], parts[0]["omitted_metadata"]) == ({"small": 1}, 1)
        assert parts[0]["more"].startswith("28,000 more characters")
        while more := parts[-1].get("more"):
            start = int(re.search(r"start=(\d+)", more)[1])
            parts.append(await call(client, "get", id="big0", start=start))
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
        assert list(shown.values())[-4:] == [12, "3.10", "$1.5", "2024-03-15"]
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


@pytest.fixture
def project(tmp_path):
    table = "".join(f"| part{n} | {n} euros for a box of ten |\n" for n in range(90))
    files = {
        "docs/guide.md": f"# Guide\n\nIntro.\n\n## Prices\n\n| Name | Price |\n|---|---|\n{table}",
        "src/pump.py": "class Pump:\n    def run(self):\n        return prime()\n",
        **{f"logs/{n:03}.txt": f"Day {n}: prime the pump.\n" for n in range(120)},
    }
    for name, text in files.items():
        (tmp_path / "app" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "app" / name).write_text(text)
    with HybridRetriever(model=None) as retriever:
        sync(retriever, [tmp_path / "app"])
        yield retriever


async def test_a_hit_has_each_fact_once_and_its_link_opens(project):
    async with Client(mcp_server(project)) as client:
        result = await client.call_tool("search", {"query": "part20", "k": 1})
        assert result.content[0].text == json.dumps(result.structured_content, separators=",:")
        [hit] = result.structured_content["hits"]
        assert "| part20 | 20 euros" in hit.pop("snippet")
        assert hit == {
            "link": "app/docs/guide.md#prices",
            "headings": ["Guide", "Prices"],
            "table_header": "| Name | Price |",
        }
        assert (await call(client, "get", id=hit["link"]))["text"].startswith("## Prices\n")


async def test_a_hit_without_a_link_is_opened_by_its_offsets(retriever):
    retriever.add({"id": "long", "text": "Filler of no use.\n\n" * 900 + "The needle."})
    async with Client(mcp_server(retriever)) as client:
        [hit] = (await call(client, "search", query="needle", mode="sparse"))["hits"]
        assert hit.pop("snippet") == "The needle."
        opened = await call(client, "get", **hit)
        assert opened == {"text": retriever.search("needle", mode="sparse")[0].text}


async def test_the_exact_tools_say_what_is_left_and_how_to_get_it(project):
    async def pages(tool, field, **arguments):
        answers = [await call(client, tool, **arguments)]
        while more := answers[-1].get("more"):
            answers.append(await call(client, tool, **arguments, skip=int(more.split("=")[1])))
        return answers[0]["more"], [each for answer in answers for each in answer[field]]

    project.add({"id": "book", "text": "".join(f"# Chapter {n}\n" for n in range(900))})
    async with Client(mcp_server(project)) as client:
        more, ids = await pages("grep", "matches", pattern="prime")
        assert (more, len(set(ids)), len(ids)) == ("71 more: pass skip=50", 121, 121)
        more, ids = await pages("list", "ids", prefix="app/logs/")
        assert (more, ids) == ("20 more: pass skip=100", list(project.ids(prefix="app/logs/")))
        _, sections = await pages("outline", "sections", id="book")
        assert sections == [f"Chapter {n} #L{n + 1}" for n in range(900)]
        assert await call(client, "list", prefix="app") == {
            "ids": [],
            "folders": {"app/docs/": 1, "app/logs/": 120, "app/src/": 1},
        }
        assert "regex=true" in (await call(client, "grep", pattern=r"prime\("))["warning"]
        assert await call(client, "grep", pattern=r"prime\(", regex=True) == {
            "total": 1,
            "matches": {"app/src/pump.py": ["3: return prime()"]},
        }
        outline = await call(client, "outline", id="app/src/pump.py")
        assert outline == {"sections": ["Pump #L1-L3", " run #L2-L3"]}
        assert await call(client, "outline", id="app/src/p%75mp.py#L2") == outline


async def test_a_long_line_is_cut_around_its_match(retriever):
    retriever.add({"id": "wide", "text": "Cover.\f" + "left " * 900 + "needle" + " right" * 900})
    async with Client(mcp_server(retriever)) as client:
        [line] = (await call(client, "grep", pattern="needle"))["matches"]["wide"]
    assert re.fullmatch(r"1 \(page 2\): …[a-z ]{30,99}needle[a-z ]{30,150}…", line)


async def test_a_near_miss_gets_a_suggestion(project):
    async with Client(mcp_server(project)) as client:
        for tool, id in [("get", "pump.py#L2"), ("outline", "app/src/pumps.py")]:
            assert "did you mean 'app/src/pump.py'?" in await refusal(client, tool, id=id)
        assert "did you mean 'app/src/'?" in (await call(client, "list", prefix="src"))["warning"]
        for filter, meant in [
            ({"format": "Markdown"}, "markdown"),
            ({"formats": "code"}, "format"),
            ({"source": {"$nin": ["app/src/pump.py", "logs/077.txt"]}}, "app/logs/077.txt"),
        ]:
            for tool, argument in [("search", "query"), ("grep", "pattern"), ("list", "prefix")]:
                answer = await call(client, tool, filter=filter, **{argument: "app"})
                assert answer["warning"].endswith(f"did you mean {meant!r}?")


async def test_no_tool_tells_of_a_hidden_document(retriever):
    calls = [
        ("grep", {"pattern": "merger"}),
        ("grep", {"pattern": "e", "filter": {"team": "lawyer"}}),
        ("search", {"query": "merger", "filter": {"tenant": "bolts", "teams": "x"}}),
        *(("list", {"prefix": prefix}) for prefix in ("", "deals/", "deal/")),
        *(("outline", {"id": id}) for id in ("deals/merger.md", "merger.md")),
        *(("get", {"id": "deals/merger.md" + end}) for end in ("", "x", "#L1", "#L9", "#none")),
    ]

    async def answers():
        async with Client(mcp_server(retriever, ACME)) as client:
            return [await client.call_tool(*each) for each in calls]

    retriever.add({"id": "a3", "text": "Ours.", "metadata": {**ACME, "team": "ops"}})
    before = await answers()
    hidden = {"tenant": "bolt", "team": "lawyers"}
    retriever.add({"id": "deals/merger.md", "text": "# The merger", "metadata": hidden})
    assert await answers() == before
