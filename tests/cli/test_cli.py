import io
import json
import os
import re
import signal
import subprocess
import sys
from datetime import date

import pytest
from conftest import MINILM
from reading import tree

from hybrid_retriever import HybridRetriever, cli
from hybrid_retriever.cli import app
from hybrid_retriever.integrations.chunks import to_chunk
from hybrid_retriever.plain import plain
from hybrid_retriever.sync import sync

COMMAND = [sys.executable, "-m", "hybrid_retriever"]
FILES = {
    "net.md": "# Network\n\n## Resets\n\nERR_CONN_RESET means that the peer dropped connections.\n",
    "pets.txt": "Puppies need a walk every morning.\n",
    "shop.csv": "id,text,year,shop\nrug,A wool rug,2019,o'hara\nmat,A wool mat,2024,007\n",
}


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command beside `docs` and its index `kb`. Returns its output, or its error."""

    def run(*arguments, status=0):
        returned, (out, err) = cli.run(arguments), capsys.readouterr()
        assert returned == status, err
        return err if status else out

    monkeypatch.chdir(tmp_path)
    (tmp_path / "docs").mkdir()
    for name, text in FILES.items():
        (tmp_path / "docs" / name).write_text(text)
        os.utime(tmp_path / "docs" / name, (1e9, 1e9))
    run("index", "docs", "--index", "kb", "--model", "none")
    return run


def ids(output):
    return [hit["id"] for hit in json.loads(output)]


def test_a_correction_is_shown_and_can_be_refused(run, capsys):
    [hit] = json.loads(run("search", "pupies", "-i", "kb", "--json"))
    assert (hit["id"], hit["corrections"]) == ("docs/pets.txt", {"pupies": "puppies"})
    assert run("search", "pupies", "-i", "kb", "--json", "--no-typos") == "[]\n"
    for command in ("search", "context"):
        assert cli.run([command, "pupies", "-i", "kb"]) == 0
        output, notes = capsys.readouterr()
        assert "puppies for pupies" in notes and '"pupies" to mean "puppies"' in output
    sparse = ["search", "pupies", "-i", "kb", "--json", "--mode", "sparse"]
    assert (ids(run(*sparse)), ids(run(*sparse, "--typos"))) == ([], ["docs/pets.txt"])


def test_index_says_what_it_did(run):
    os.remove("docs/pets.txt")
    assert run("index", "-i", "kb") == (
        "Read 0 of 2 files. 0 documents added, 0 updated, 1 removed; the index has 3.\n"
    )
    assert list(json.loads(run("info", "-i", "kb", "--json"))["sources"]) == ["docs"]
    assert run("forget", "docs", "-i", "kb") == "3 documents removed; the index has 0.\n"


def test_index_goes_on_with_pending_vectors_and_searches_tell_of_them(run, minilm, capsys, caplog):
    with HybridRetriever("late", model=minilm) as retriever:
        sync(retriever, "docs", wait=False)
    assert ids(run("search", "puppies", "-i", "late", "--json")) == ["docs/pets.txt"]
    assert "4 of 4 passages are not embedded yet" in caplog.text
    assert "run `hybrid-retriever index`" in run(
        "search", "x", "-i", "late", "--mode", "dense", status=1
    )
    assert cli.run(["index", "-i", "late", "--json"]) == 0
    output, notes = capsys.readouterr()
    assert "can be searched now" in notes
    assert (json.loads(output)["files_read"], json.loads(output)["embedded"]) == (0, 4)
    assert ids(run("search", "dogs", "-i", "late", "--json"))[0] == "docs/pets.txt"


def test_a_large_deletion_waits_for_its_flag(run, tmp_path):
    rows = ["id,text", *(f"r{n},Row {n}" for n in range(40))]
    (tmp_path / "docs/rows.csv").write_text("\n".join(rows) + "\n")
    run("index", "-i", "kb")
    (tmp_path / "docs/rows.csv").write_text("\n".join(rows[:4]) + "\n")
    assert "--allow-deletes" in run("index", "-i", "kb", status=1)
    assert run("list", "-i", "kb", "--count") == "44\n"
    assert "37 removed" in run("index", "-i", "kb", "--allow-deletes")


def test_a_bad_file_is_reported_and_the_rest_go_on(run, tmp_path):
    (tmp_path / "docs/faq.csv").write_text("body,content\nWhy?,Because of tides.\n")
    (tmp_path / "docs/new.md").write_text("Lighthouses")
    assert "error: docs/faq.csv: which of" in run("index", "docs", "-i", "kb", status=1)
    assert ids(run("search", "lighthouse", "-i", "kb", "--json")) == ["docs/new.md"]
    run("index", "docs/faq.csv", "-i", "kb", "--text-column", "content")
    run("index", "docs", "-i", "kb")
    assert ids(run("search", "tides", "-i", "kb", "--json")) == ["docs/faq.csv#1"]


def test_files_are_searched_by_meaning_with_no_index(run, minilm):
    [hit] = json.loads(
        run("search", "dog exercise", "docs", "--model", MINILM, "-k", "1", "--json")
    )
    assert (hit["id"], hit["text"].strip()) == ("docs/pets.txt", FILES["pets.txt"].strip())
    assert (list(hit["legs"]), hit["legs"]["dense"]["rank"]) == (["dense"], 1)


def test_a_hit_shows_its_source_its_ranks_and_the_terms(run, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    plain = run("search", "the connection", "-i", "kb")
    assert plain.startswith("1. docs/net.md#resets  lines 1-5  (sparse #1)\n   Network\n")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    coloured = run("search", "the connection", "-i", "kb")
    assert "that the peer dropped \x1b[33m\x1b[1mconnections\x1b[0m." in coloured


def test_grep_outline_excerpt_and_a_prefix(run):
    line = FILES["net.md"].splitlines()[4]
    assert run("grep", "conn_reset", "--ignore-case", "-i", "kb") == f"docs/net.md#L5: {line}\n"
    cut = run("grep", "wool .", "--regex", "--limit", "1", "-i", "kb")
    assert cut == "mat#L1: A wool mat\n(1 of 2 lines; raise the limit)\n"
    assert json.loads(run("grep", "wool", "-f", "year<2020", "-i", "kb", "--json"))["total"] == 1
    sections = run("outline", "docs/net.md", "-i", "kb").splitlines()
    assert sections == ["docs/net.md#network  Network", "docs/net.md#resets  Network > Resets"]
    assert run("excerpt", "docs/net.md#resets", "-i", "kb") == f"## Resets\n\n{line}\n"
    assert "no document" in run("excerpt", "docs/none.md#L1", "-i", "kb", status=1)
    assert run("list", "--prefix", "docs/p", "-i", "kb") == "docs/pets.txt\n"
    assert run("list", "--prefix", "docs/", "--count", "-i", "kb") == "2\n"


def test_a_heading_is_shown_once_and_no_word_goes_with_it(run, tmp_path):
    (tmp_path / "a.md").write_text("# Guide\n\n## Install\n\n" + "Install the pump.\n\n" * 200)
    shown = run("search", "pump", "a.md", "--model", "none")
    assert shown.count("Guide > Install\n   Install the pump.") > 1
    assert "\n   the pump" not in shown
    assert "# Network" not in run("search", "peer", "-i", "kb")


def test_rerank_puts_the_answer_first(run, tmp_path):
    question = "How many people live in Berlin?"
    texts = [f"{question} People often ask.", "Berlin has a population of 3.7 million."]
    (tmp_path / "a.json").write_text(json.dumps(texts))
    search = ["search", question, "a.json", "--model", "none"]
    assert run(*search).startswith("1. a.json#1")
    assert run(*search, "--rerank").startswith("1. a.json#2  0-39  (sparse #2, rerank #1)")


def test_a_long_passage_is_shown_where_it_matches(run, tmp_path):
    (tmp_path / "long.txt").write_text("Filler words. " * 60 + "The needle. " + "More. " * 60)
    shown = run("search", "needle", "long.txt", "--model", "none")
    assert "needle" in shown and shown.count("…") == 2 and len(shown) < 400


@pytest.mark.parametrize(
    "command", [["search"], ["search", "--full"], ["search", "--json"], ["context"]]
)
def test_markup_and_escape_codes_stay_text(run, tmp_path, command):
    hostile = "[bold]x[/oops] :smile: \x1b[2J \x9b1m \u202e"
    record = {"id": hostile, "title": hostile, "text": f"needle {hostile}"}
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    shown = run(*command, "needle", "a.jsonl", "--model", "none")
    assert "[bold]x[/oops] :smile:" in shown
    assert not set(shown) & set("\x1b\x9b\u202e")
    if "--json" in command:
        assert ids(shown) == [hostile]


@pytest.mark.parametrize(
    ("tests", "found"),
    [
        (["year=2019"], ["rug"]),
        (["year >= 2020"], ["mat"]),
        (["shop=o'hara"], ["rug"]),
        (["shop=007"], ["mat"]),
        (["folder=docs", "format=csv", "year=2024"], ["mat"]),
        (["year!=2019", "year<2024"], []),
        (['{"year": {"$in": [2024]}}'], ["mat"]),
    ],
)
def test_filters(run, tests, found):
    options = [f"--filter={test}" for test in tests]
    assert ids(run("search", "wool", "-i", "kb", "--json", *options)) == found


@pytest.mark.parametrize("command", ["search wool", "context wool", "explain wool rug"])
def test_a_filter_on_a_key_that_no_document_has_is_noted(run, capsys, command):
    assert cli.run([*command.split(), "-i", "kb", "-f", "shops!=007", "-f", "year>0"]) == 0
    [warning] = capsys.readouterr().err.splitlines()
    assert "no document has the key 'shops'" in warning


def test_a_record_names_its_file_and_keeps_its_codes(run):
    run("index", "docs", "-i", "kb", "--keep-as-text", "year")
    assert run("search", "rug", "-i", "kb").startswith("1. rug  in docs/shop.csv  0-10  (")
    assert json.loads(run("search", "rug", "-i", "kb", "--json"))[0]["metadata"]["year"] == "2019"


def test_each_line_of_input_gets_a_line_of_json(run, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("\ufeffrug\r\n\nmat\n"))
    lines = run("search", "-", "-i", "kb", "--json").splitlines()
    assert list(map(ids, lines)) == [["rug"], [], ["mat"]]


def test_json_hides_the_notes_of_an_adapter(run):
    with HybridRetriever("kb") as retriever:
        retriever.add(to_chunk("tide", "Lighthouses", {"span": (1, 2)}))
    [hit] = json.loads(run("search", "lighthouse", "-i", "kb", "--json"))
    [source] = json.loads(run("context", "lighthouse", "-i", "kb", "--json"))["sources"]
    assert hit["metadata"] == source["metadata"] == {"span": [1, 2]}


def test_context_and_explain(run):
    context = json.loads(run("context", "puppies", "-i", "kb", "--max-tokens", "80", "--json"))
    assert [source["id"] for source in context["sources"]] == ["docs/pets.txt"]
    assert run("context", "puppies", "-i", "kb", "--max-tokens", "80") == context["text"] + "\n"
    assert "no term matched" in run("explain", "puppies", "rug", "-i", "kb")
    explained = json.loads(run("explain", "wool rug", "rug", "-i", "kb", "--json"))
    assert (explained["rank"], explained["terms"][0]["df"]) == (1, 2)


def test_list_get_and_save(run):
    with HybridRetriever("kb") as retriever:
        retriever.add(to_chunk("a\nrug\x1b", "one\x1b\ftwo", {"day": date(2025, 1, 2)}))
    run("save", "copy", "-i", "kb")
    assert "already holds an index" in run("save", "copy", "-i", "kb", status=1)
    listed = run("list", "-i", "copy").splitlines()
    assert listed == [r"a\nrug\x1b", "docs/net.md", "docs/pets.txt", "mat", "rug"]
    assert run("list", "-i", "kb", "-f", "year>2020", "--count") == "1\n"
    head = {"id": "a\nrug\x1b", "title": "", "metadata": {"day": "2025-01-02"}}
    assert json.loads(run("list", "-i", "kb", "-f", "day>2020-01-01", "--json")) == head
    whole = head | {"text": "one\x1b\ftwo", "embedding": None, "markup": True, "origin": None}
    assert json.loads(run("get", head["id"], "-i", "kb", "--json")) == whole
    assert run("get", head["id"], "-i", "kb") == "one\\x1b\ntwo\n"
    assert "year 2 number 2019, 2024" in " ".join(run("list", "-i", "kb", "--keys").split())
    day = {"key": "day", "documents": 1, "kinds": ["date"], "values": ["2025-01-02"]}
    assert json.loads(run("list", "-i", "kb", "--keys", "--json"))[-1] == day


def test_delete_takes_only_what_was_meant(run, monkeypatch):
    def move(id, team):
        with HybridRetriever("kb") as retriever:
            retriever.add({"id": id, "text": "x", "metadata": {"team": team}})

    for id, team in zip("abcd", "xxyz", strict=True):
        move(id, team)
    for line, cause in {
        "": "either ids or --filter",
        "a typo": "the id 'typo'",
        "a rug": "the file docs/shop.csv",
        "-f team!=x --yes": "the file docs/net.md",
        "-f taem!=x": "the key 'taem'",
        "-f taem!=x --yes": "key 'taem'",
        "-f team=x": "matches 2 of 8 documents",
    }.items():
        assert cause in run("delete", "-i", "kb", *line.split(), status=1)
    assert run("delete", "c", "-i", "kb") == "1 document deleted; the index has 7.\n"
    assert run("delete", "-f", "team=z", "--yes", "-i", "kb").endswith("has 6.\n")

    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setattr("typer.confirm", lambda *_, err: False)
    run("delete", "-f", "team=x", "-i", "kb", status=1)
    monkeypatch.setattr("typer.confirm", lambda *_, err: [move("b", "y"), move("e", "x")])
    run("delete", "-f", "team=x", "-i", "kb")
    assert run("list", "-i", "kb", "-f", "team>a").split() == ["b", "e"]


def test_the_commands_take_the_options_that_python_does(run):
    line = "wool -i kb --json --phrasing puppies --boost year=0.5 --ranking clicks=rug,mat"
    line += " --weight clicks=3 --set k1=2.5 --set depth=20"
    options = {"phrasings": "puppies", "boost": {"year": 0.5}, "weights": {"clicks": 3}}
    options |= {"rankings": {"clicks": ["rug", "mat"]}, "k1": 2.5, "depth": 20}
    with HybridRetriever("kb") as retriever:
        for command, extra, expected in [
            ("search", [], retriever.search("wool", **options)),
            ("context", ["-k", "2"], retriever.context("wool", k=2, **options)),
            ("explain", ["rug"], retriever.explain("wool", "rug", **options)),
        ]:
            assert json.loads(run(command, *line.split(), *extra)) == plain(expected)


def test_a_mistyped_boost_is_noted(run, capsys):
    assert cli.run(["search", "wool", "-i", "kb", "--boost", "yeer=1", "--boost", "year=1"]) == 0
    assert capsys.readouterr().err.splitlines() == [
        "warning: no document has the key 'yeer'; check its spelling"
    ]


def test_upkeep(run, tmp_path):
    largest = max((tmp_path / "kb").glob("*.seg*"), key=os.path.getsize)
    largest.write_bytes(largest.read_bytes()[:100])
    assert largest.name in run("check", "-i", "kb", status=1)
    run("check", "-i", "kb", "--repair")
    run("compact", "-i", "kb")
    assert run("check", "-i", "kb") == "No faults.\n"
    assert ids(run("search", "puppy", "-i", "kb", "--json")) == ["docs/pets.txt"]
    run("reindex", "-i", "kb", "--language", "none")
    assert ids(run("search", "puppy", "-i", "kb", "--json")) == []


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("search x -i new", 1, "there is no index at"),
        ("info -i new", 1, "there is no index at"),
        ("index -i new", 1, "there is no index at"),
        ("index dcos -i new", 1, "no file or folder at dcos"),
        ("index docs -i new --model none --language klingon", 1, "unknown language"),
        ("index docs -i new --encoding klingon", 1, "unknown encoding"),
        ("index docs -i kb --language german", 1, "run reindex --language"),
        ("index docs -i docs --model none", 1, "choose an empty folder"),
        ("index kb -i kb", 1, "kb is an index"),
        ("search x kb", 1, "give it as --index kb"),
        ("search two words -i kb", 1, "put quotes around"),
        ("search x -i kb --text-column answer", 1, "for reading files"),
        ("search x -i kb -f year", 1, "write KEY=VALUE"),
        ("search x -i kb -f {}", 1, "non-empty"),
        ("search x -i kb -k -1", 1, "k must be"),
        ("search x -i kb --mode dense", 1, "no model; use --mode sparse"),
        ("search x -i kb --mode fuzzy", 2, "search --help"),
        ("search x -i kb --boost year", 1, "write it like published=0.3"),
        ("search x -i kb --set kl=2", 1, "unknown setting 'kl'"),
        ("search x -i kb --set depth=1.5", 1, "depth must be"),
        ("get nothing -i kb", 1, "no document has the id"),
        ("save new -i old", 1, "there is no index at"),
        ("serach", 2, "No such command"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_no_folder(run, line, status, cause):
    [message] = run(*line.split(), status=status).splitlines()
    assert message.startswith("error: ") and cause in message
    assert not os.path.exists("new")


@pytest.mark.parametrize("name", ["", *app.MODULES])
def test_every_help_has_an_example(capsys, name):
    assert cli.run([*name.split(), "--help"]) == 0
    assert re.search(rf"\n    (\w+=\S+ )?hybrid-retriever {name}", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("line", "unneeded"),
    [("--help", "numpy numba faiss torch"), ("search rug -i kb", "torch onnxruntime chardet rich")],
)
def test_a_command_imports_only_what_it_needs(run, line, unneeded):
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], *line.split()]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {row.rpartition("|")[2].strip() for row in report.splitlines()}
    assert "typer" in imported and not imported & set(unneeded.split())


@pytest.mark.parametrize("status", [app.INTERRUPTED, app.PIPE_CLOSED])
def test_ctrl_c_and_a_closed_pipe_end_quietly(run, status):
    with subprocess.Popen(
        [*COMMAND, "search", "-", "-i", "kb"],
        **dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE),
        bufsize=0,
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        process.stdin.write("rug café\n".encode())
        assert process.stdout.readline().decode() == "> rug café\n"
        if status == app.INTERRUPTED:
            process.send_signal(signal.SIGINT)
        else:
            while not process.stdout.readline().startswith(b"1. rug"):
                pass
            process.stdout.close()
            process.stdin.write(b"rug\n")
        assert (process.wait(60), process.stderr.read()) == (status, b"")


def test_long_lines_of_code_are_not_joined(run, tmp_path):
    (tmp_path / "a.py").write_text(f"first = {'1' * 60}\nend = 2\n")
    assert "1\n   end = 2\n" in run("search", "first", "a.py", "--model", "none")


def test_context_says_when_a_question_is_on_another_subject(run, capsys):
    run("reindex", "-i", "kb", "--model", "english")
    assert json.loads(run("context", "puppies", "-i", "kb", "--json"))["on_topic"] > 0.5
    for floor, prints in [([], True), (["--min-on-topic", "0.5"], False)]:
        assert cli.run(["context", "who won the battle of Hastings?", "-i", "kb", *floor]) == 0
        out, err = capsys.readouterr()
        assert bool(out) == prints and "does not seem to cover this subject" in err


def test_index_names_what_it_skips(tmp_path, capsys):
    tree(tmp_path / "d", dict.fromkeys([".env", "a.md", *(f"{n}.bin" for n in range(6))], "text"))
    assert (
        cli.run(["index", str(tmp_path / "d"), "-i", str(tmp_path / "i"), "--model", "none"]) == 0
    )
    assert (
        "Skipped d/0.bin, d/1.bin, d/2.bin, d/3.bin, d/4.bin and 2 more." in capsys.readouterr().err
    )
