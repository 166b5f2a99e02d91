import json
import os
import random
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice

import pytest

from hybrid_retriever import HybridRetriever
from hybrid_retriever.errors import InputError
from hybrid_retriever.readers import formats, read
from hybrid_retriever.sync import forget, run, sync


@pytest.fixture
def retriever(tmp_path, encoder, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with HybridRetriever(tmp_path / "kb", model=encoder) as retriever:
        yield retriever


def write(path, content):
    """Saved long ago, and always at the same moment: an edit must be noticed all the same."""
    if not isinstance(content, str):
        content = "".join(json.dumps({"id": id, "text": content[id]}) + "\n" for id in content)
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    with open(path, "w") as file:
        file.write(content)
    os.utime(path, (1e9, 1e9))


def texts(retriever):
    hits = retriever.search("x", k=10_000, mode="dense", unit="document")
    assert len(hits) == len(retriever)
    return {hit.id: retriever.get(hit.id).text for hit in hits}


def counts(result):
    assert not result.failed
    return result.files_read, result.added, result.updated, result.removed


def test_only_what_changed_is_read_and_embedded(retriever, encoder):
    for name in "abc":
        write(f"docs/{name}.md", f"text {name}")
    assert counts(sync(retriever, "docs")) == (3, 3, 0, 0)
    assert counts(sync(retriever, "docs")) == (0, 0, 0, 0)
    encoder.documents.clear()
    write("docs/a.md", "new text")
    os.remove("docs/b.md")
    assert counts(sync(retriever)) == (1, 0, 1, 1)
    assert texts(retriever) == {"docs/a.md": "new text", "docs/c.md": "text c"}
    assert encoder.documents == ["a.md\nnew text"]


def test_ids_do_not_depend_on_the_working_directory(retriever, tmp_path, monkeypatch):
    write("docs/sub/a.md", "text")
    os.symlink("docs", "alias")
    sync(retriever, "docs/")
    monkeypatch.chdir("docs/sub")
    assert counts(sync(retriever, ["..", tmp_path / "alias"])) == (0, 0, 0, 0)
    assert list(texts(retriever)) == ["docs/sub/a.md"]


def test_sources_of_one_name_stay_apart(retriever):
    write("a/docs/x.md", "from a")
    write("b/docs/x.md", "from b")
    retriever.add({"id": "own", "text": "mine"})
    sync(retriever, "a/docs")
    sync(retriever, "b/docs")
    assert texts(retriever) == {"docs/x.md": "from a", "b/docs/x.md": "from b", "own": "mine"}
    os.rename("a/docs/x.md", "a/docs/x.bak")
    os.rename("b/docs/x.md", "b/docs/x.bak")
    sync(retriever, "a/docs")
    assert texts(retriever).keys() == {"b/docs/x.md", "own"}


def test_a_taken_id_is_reported_and_never_overwritten(retriever):
    retriever.add({"id": "2", "text": "mine"})
    write("a.jsonl", {"1": "from a"})
    write("b.jsonl", {"1": "from b", "2": "also b", "3": "free"})
    sync(retriever, "a.jsonl")
    for _ in range(2):
        cause = sync(retriever, "b.jsonl").failed["b.jsonl"]
        assert "'1' is taken by a.jsonl" in cause and "(and 1 more)" in cause
    assert texts(retriever) == {"1": "from a", "2": "mine", "3": "free"}
    assert counts(sync(retriever, "b.jsonl", id_column=None)) == (1, 3, 0, 1)


def test_bad_records_are_reported_and_keep_their_documents(retriever):
    write("a.jsonl", {"1": "one", "2": "two"})
    sync(retriever, "a.jsonl")
    lines = ['{"id": 2, "te', '{"id": 3, "text": "three"}', '{"id": 3, "text": "again"}']
    write("a.jsonl", "\n".join([*lines, r'{"id": "4\u0000", "text": "four"}']))
    cause = sync(retriever).failed["a.jsonl"]
    assert cause.startswith("line 1: not one whole JSON") and cause.endswith("(and 2 more)")
    assert texts(retriever) == {"2": "two", "3": "three"}


def test_a_renamed_file_is_not_embedded_again(retriever, encoder):
    write("docs/a.jsonl", {"1": "one"})
    write("docs/a.md", "# Title\n\nText.")
    sync(retriever, "docs")
    encoder.documents.clear()
    os.rename("docs/a.jsonl", "docs/b.jsonl")
    os.rename("docs/a.md", "docs/b.md")
    sync(retriever)
    assert (texts(retriever).keys(), encoder.documents) == ({"1", "docs/b.md"}, [])


def test_a_missing_source_removes_nothing_until_it_is_forgotten(retriever):
    write("docs/a.md", "text")
    write("other.md", "text")
    sync(retriever, ["docs", "other.md"])
    shutil.rmtree("docs")
    with pytest.raises(InputError, match="no file or folder at docs"):
        sync(retriever, "docs")
    assert "cannot be found" in sync(retriever).failed["docs"]
    assert len(retriever) == 2
    assert forget(retriever, "docs") == 1
    assert counts(sync(retriever)) == (0, 0, 0, 0)
    with pytest.raises(InputError, match="not a source"):
        forget(retriever, "docs")


WITHOUT_PERMISSION = """
import os
from hybrid_retriever import HybridRetriever
from hybrid_retriever.sync import sync

retriever = HybridRetriever(model=None)
sync(retriever, "docs")
os.remove("docs/gone.md")
sync(retriever, "docs")  # all is now imported and compiled, wherever it is installed
for name, mode in {"a.md": 0, "closed": 0, "listable": 0o444}.items():
    os.chmod(f"docs/{name}", mode)
os.remove("docs/later.md")
if os.getuid() == 0:
    os.seteuid(65534)
result = sync(retriever)
print(sorted(result.failed), result.removed, len(retriever))
"""


def test_what_cannot_be_read_keeps_its_documents():
    with tempfile.TemporaryDirectory() as folder:  # pytest's own is closed to other users
        os.chmod(folder, 0o755)
        for name in ("a", "closed/a", "listable/a", "gone", "later"):
            write(f"{folder}/docs/{name}.md", "text")
        command = [sys.executable, "-c", WITHOUT_PERMISSION]
        printed = subprocess.check_output(command, cwd=folder, text=True)
    assert printed == "['docs/a.md', 'docs/closed', 'docs/listable/a.md'] 1 3\n"


def test_a_binary_is_skipped_unless_it_was_text_before(retriever):
    write("docs/a.md", "text")
    write("docs/film.ts", ("G@\0\x10" + "\0" * 184) * 10)
    sync(retriever, "docs")
    write("docs/a.md", "\0" * 100)
    result = sync(retriever)
    assert (result.skipped, list(result.failed)) == (["docs/film.ts"], ["docs/a.md"])
    assert texts(retriever) == {"docs/a.md": "text"}


def test_an_unchanged_sync_writes_nothing(retriever):
    write("docs/a.md", "text")
    sync(retriever, "docs")
    with closing(sqlite3.connect("kb/catalogue.sqlite")) as watcher:
        before = watcher.execute("PRAGMA data_version").fetchall()
        sync(retriever, "docs")
        assert watcher.execute("PRAGMA data_version").fetchall() == before


def test_a_new_version_of_a_reader_has_only_its_files_read_again(retriever, monkeypatch):
    write("docs/a.md", "text")
    write("docs/b.txt", "text")
    sync(retriever, "docs")
    for change in [{"revision": 99}, {"libraries": "pytest"}]:
        changed = formats.FORMATS["markdown"]._replace(**change)
        monkeypatch.setitem(formats.FORMATS, "markdown", changed)
        assert [sync(retriever).files_read for _ in range(2)] == [1, 0]


def test_a_newly_ignored_file_leaves_the_index(retriever):
    write("docs/secret.md", "text")
    sync(retriever, "docs")
    write("docs/.gitignore", "secret.md")
    assert counts(sync(retriever)) == (0, 0, 0, 1)


@pytest.mark.parametrize(
    "change",
    [
        lambda retriever: retriever.delete(["own", "2"]),
        lambda retriever: retriever.delete(filter={"source": "docs/a.md"}),
        lambda retriever: retriever.add(["new", {"id": "docs/a.md", "text": "replaced"}]),
        lambda retriever: retriever.add("new", replace="all", allow_deletes=True),
    ],
)
def test_only_a_sync_changes_a_synced_document(retriever, change):
    write("docs/a.md", "text")
    write("docs/b.jsonl", {"1": "one", "2": "two"})
    sync(retriever, "docs")
    retriever.add({"id": "own", "text": "mine"})
    before = texts(retriever)
    with pytest.raises(InputError, match="only a sync can change it"):
        change(retriever)
    assert texts(retriever) == before
    assert retriever.add(read("docs")).unchanged == 3
    forget(retriever, "docs")
    assert retriever.add({"id": "2", "text": "free again"}).added == 1


@pytest.mark.parametrize("order", [1, -1])
def test_a_source_inside_another_keeps_its_options_and_is_indexed_once(retriever, order):
    write("docs/a.md", "text")
    write("docs/faq.csv", "id,answer\nq1,Because.\n")
    for source, options in [("docs", {}), ("docs/faq.csv", {"text_columns": "answer"})][::order]:
        sync(retriever, source, **options)
    write("docs/faq.csv", "id,answer\nq1,Just so.\n")
    assert counts(sync(retriever, "docs")) == (1, 0, 1, 0)
    assert texts(retriever) == {"docs/a.md": "text", "q1": "Just so."}
    os.remove("docs/faq.csv")
    assert counts(sync(retriever, "docs")) == (0, 0, 0, 1)


def test_a_project_can_move_with_its_index(tmp_path):
    write(tmp_path / "old/docs/a.md", "text")
    with HybridRetriever(tmp_path / "old/kb", model=None) as retriever:
        sync(retriever, tmp_path / "old/docs")
    (tmp_path / "old").rename(tmp_path / "new")
    with HybridRetriever(tmp_path / "new/kb") as retriever:
        assert counts(sync(retriever, tmp_path / "new/docs")) == (0, 0, 0, 0)


def test_an_interrupted_file_resumes(retriever, encoder, monkeypatch):
    monkeypatch.setattr(run, "_until", lambda deadline, documents: islice(documents, 70))
    monkeypatch.setattr(run, "PAGE_DOCUMENTS", 50)
    write("big.jsonl", {f"d{number}": f"text {number}" for number in range(400)})

    def interrupt(*_):
        if len(retriever) > 50:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sync(retriever, "big.jsonl", progress=interrupt)
    kept = len(retriever)
    assert 50 < kept < 400
    encoder.documents.clear()
    reports = []
    result = sync(retriever, progress=lambda *report: reports.append(report))
    assert counts(result) == (1, 400 - kept, 0, 0)
    assert len(encoder.documents) == 400
    assert sum(done for done, _ in reports) == reports[-1][1] == os.path.getsize("big.jsonl")


def test_syncs_at_once_take_turns(retriever):
    write("a.jsonl", {str(number): f"text {number}" for number in range(300)})
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda _: counts(sync(retriever, "a.jsonl")), range(3)))
    assert sorted(results) == [(0, 0, 0, 0), (0, 0, 0, 0), (1, 300, 0, 0)]


@pytest.mark.parametrize("seed", range(3))
def test_after_any_history_the_index_equals_the_files(retriever, monkeypatch, seed):
    """Records move between files, and some syncs are cut short."""
    monkeypatch.setattr(run, "BATCH_SECONDS", 0)
    monkeypatch.setattr(run, "PAGE_DOCUMENTS", 3)
    chance = random.Random(seed)

    def interrupt(*_):
        if chance.random() < 0.3:
            raise KeyboardInterrupt

    for _ in range(12):
        shutil.rmtree("docs", ignore_errors=True)
        os.mkdir("docs")
        files = {}
        for id in chance.sample("abcdefgh", 5):
            files.setdefault(f"docs/{chance.randrange(4)}.jsonl", {})[id] = chance.choice("xyz")
        for name, content in (files | {f"docs/{chance.randrange(3)}.md": "prose"}).items():
            write(name, content)
        try:
            result = sync(retriever, "docs", progress=interrupt if chance.random() < 0.5 else None)
        except KeyboardInterrupt:
            continue
        assert not result.failed
        assert texts(retriever) == {document.id: document.text for document in read("docs")}
