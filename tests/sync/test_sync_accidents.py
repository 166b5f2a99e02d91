"""Sync deletes only on evidence."""

import json
import os
import random
import shutil
from pathlib import Path

import pytest
from reading import tree

from hybrid_retriever import HybridRetriever
from hybrid_retriever.errors import InputError
from hybrid_retriever.sync import forget, lost_keys, run, sync


@pytest.fixture
def retriever(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(run, "CLOCK_TICK", 0)  # so that files which were just written get stamps
    with HybridRetriever(tmp_path / "kb", model=None) as retriever:
        yield retriever


def write(files):
    tree(Path(), files)


def line(id, text="x"):
    return json.dumps({"id": id, "text": text}) + "\n"


def documents(retriever):
    """Every text of these tests holds the word x."""
    hits = retriever.search("x", k=10_000, unit="document")
    assert len(hits) == len(retriever)
    return {hit.id: (hit.metadata["source"], retriever.get(hit.id).text) for hit in hits}


def point(link, target):
    Path(link).unlink(missing_ok=True)
    os.symlink(target, link)


@pytest.mark.parametrize("left", [None, ".keep", "lost+found/1.md", "Thumbs.db", "bare/.keep"])
@pytest.mark.parametrize("mount", ["docs", "docs/share"])
@pytest.mark.parametrize("sources", [["docs"], ["docs", "docs/share"], ["docs/share/b", "docs"]])
def test_an_empty_mount_point_removes_nothing(retriever, sources, mount, left):
    write({"docs/a.md": "x", "docs/share/a.md": "x", "docs/share/b/a.md": "x"})
    for source in sources:
        sync(retriever, source)
    before = documents(retriever)
    os.rename(mount, "elsewhere")
    os.mkdir(mount)
    write({f"{mount}/{left}": "x"} if left else {})
    assert f"forget {Path(mount).resolve()}" in sync(retriever, "docs").failed[mount]
    assert documents(retriever) == before

    shutil.rmtree(mount)
    os.rename("elsewhere", mount)
    result = sync(retriever)
    assert (result.failed, result.files_read, documents(retriever)) == ({}, 0, before)


def test_a_folder_can_be_emptied_on_purpose(retriever):
    write({f"docs/{name}/a.md": f"x {name}" for name in ("deleted", "emptied", "moved", "kept")})
    sync(retriever, "docs")
    shutil.rmtree("docs/deleted")
    os.remove("docs/emptied/a.md")
    os.rename("docs/moved/a.md", "docs/a.md")
    assert list(sync(retriever).failed) == ["docs/emptied"]
    assert forget(retriever, "docs/emptied") == 1
    assert not sync(retriever).failed
    assert documents(retriever).keys() == {"docs/a.md", "docs/kept/a.md"}
    with pytest.raises(InputError, match="not a source"):
        forget(retriever, "docs/kep")


@pytest.mark.parametrize("source", ["docs", "docs/{name}"])
@pytest.mark.parametrize(
    ("name", "full", "emptied"),
    [
        *(("a.md", "x", emptied) for emptied in ("", " \n")),
        *(("a.csv", "id,text\n1,x\n", emptied) for emptied in ("", "id,text\n")),
        *(("a.jsonl", line("1"), emptied) for emptied in ("", "\n", "[]", '{"error": "x"}')),
        *(("a.json", f"[{line('1')}]", emptied) for emptied in ("[]", "null", '{"x": []}')),
        ("settings.json", '{"x": 1}', "{}"),
    ],
)
def test_an_empty_export_removes_nothing_until_it_is_forgotten(
    retriever, source, name, full, emptied
):
    write({f"docs/{name}": full})
    sync(retriever, source.format(name=name))
    before = documents(retriever)
    write({f"docs/{name}": emptied})
    for _ in range(2):
        [cause] = sync(retriever).failed.values()
        assert f"1 document is kept; if that was meant, forget {Path.cwd()}/docs/{name}" in cause
        assert documents(retriever).items() >= before.items()
    forget(retriever, f"docs/{name}")
    assert not sync(retriever).failed
    assert documents(retriever).keys().isdisjoint(before)


@pytest.mark.parametrize(
    ("bad", "is_held_back"),
    [
        (b'{"id": "b", "text": {"a": 1}}\n', False),
        (b'{"id": "b", "txt": "x"}\n', False),
        (b'{"id": "b", "text": "f\xc3\xbcr caf\xe9"}\n', False),
        (b'{"id": "b", "text": "x", "deep": %s}\n' % (b"[" * 40 + b"]" * 40), False),
        (b'{"id": "b", "text": "a "quote""}\n', False),
        (b'{"id": "b", "text": "cut off', True),
        (b'{"id": "b", "te{"id": "c", "text": "x"}\n', True),
        (b'{"by": {"id": "a"}, "text": "x\n', True),
        (b'{"id": "b\n', True),
        (b"timed out\n", True),
    ],
)
def test_a_deletion_goes_through_beside_a_bad_record(retriever, bad, is_held_back):
    write({"a.jsonl": line("a") + line("b") + line("c")})
    sync(retriever, "a.jsonl")
    write({"a.jsonl": line("a").encode() + bad})
    assert ("held back" in sync(retriever).failed["a.jsonl"]) == is_held_back
    assert documents(retriever).keys() == set("abc" if is_held_back else "ab")


@pytest.mark.parametrize(
    ("name", "whole"),
    [
        ("a.csv", 'id,text,year\na,x,1\nbb,"x, y",2024\ncc,x,3\n'),
        ("a.jsonl", line("a") + line("bb") + line("cc")),
        ("a.json", f"[\n{line('a')},{line('bb')},{line('cc')}]"),
    ],
    ids=["csv", "jsonl", "json"],
)
def test_an_export_that_is_cut_off_in_a_record_removes_nothing(retriever, name, whole):
    write({name: whole})
    sync(retriever, name)
    start = whole.index("bb")
    for end in range(start + 1, whole.index("\n", start)):
        write({name: whole[:end]})
        result = sync(retriever)
        assert (list(result.failed), result.removed) == ([name], 0), whole[:end]


def test_a_table_that_never_had_a_last_line_end_can_lose_rows(retriever):
    for content in ("id,text\na,x\nb,x", "id,text\na,x"):
        write({"a.csv": content})
        assert not sync(retriever, "a.csv").failed
    assert documents(retriever).keys() == {"a"}


def test_a_number_does_not_tell_which_record_is_bad(retriever):
    write({"a.jsonl": '"x one"\n"x two"\n"x three"\n'})
    sync(retriever, "a.jsonl")
    write({"a.jsonl": '"x two"\n{"text": "x three", "deep": ' + "[" * 40 + "]" * 40 + "}\n"})
    assert "held back" in sync(retriever).failed["a.jsonl"]
    assert retriever.search("three")


@pytest.mark.parametrize("keeps_old", [True, False])
@pytest.mark.parametrize(
    ("link", "target", "source"),
    [
        ("current", "{}", "current"),
        ("current", "{}", "current/docs"),
        ("a.md", "{}/docs/a.md", "a.md"),
    ],
)
def test_a_source_follows_its_link(retriever, link, target, source, keeps_old):
    write({"v1/docs/a.md": "x v1", "v1/docs/b.md": "x v1", "v2/docs/a.md": "x v2"})
    write({"v3/docs/a.md": "x v3"})
    for old, new, named in [(None, "v1", source), ("v1", "v2", source), ("v2", "v3", None)]:
        point(link, target.format(new))
        if old and not keeps_old:
            shutil.rmtree(old)
        assert not sync(retriever, named).failed
        assert {text for _, text in documents(retriever).values()} == {f"x {new}"}
    os.remove(link)
    assert forget(retriever, source) == 1


def test_a_source_inside_a_link_moves_with_it(retriever):
    write({"v1/faq.csv": "q,a\nWhy?,x one\n", "v2/faq.csv": "q,a\nWhy?,x two\n"})
    point("current", "v1")
    sync(retriever, "current")
    sync(retriever, "current/faq.csv", text_columns="a")
    point("current", "v2")
    sync(retriever, "current")
    assert documents(retriever) == {"current/faq.csv#1": ("current/faq.csv", "x two")}


def test_a_link_that_comes_to_another_source_indexes_nothing_twice(retriever):
    write({"v1/a.md": "x", "v2/a.md": "x"})
    point("current", "v1")
    sync(retriever, ["current", "v2"])
    point("current", "v2")
    sync(retriever, "current")
    assert documents(retriever).keys() == {"v2/a.md"}
    point("current", "v1")
    sync(retriever, "current")
    assert documents(retriever).keys() == {"current/a.md", "v2/a.md"}


def test_an_alias_does_not_lead_a_source_astray(retriever):
    write({"docs/a.md": "x", "other/b.md": "x"})
    point("alias", "docs")
    sync(retriever, "docs")
    sync(retriever, "alias")
    point("alias", "other")
    sync(retriever)
    assert documents(retriever).keys() == {"docs/a.md"}


class History:
    """A release behind a link, which is edited, damaged and mended at random."""

    FILES = ("a.jsonl", "b.csv", "c.md", "sub/d.jsonl", "sub/e.md", "sub/deep/f.md")

    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.serial = 0
        self.release()

    def step(self):
        events = [self.edit] * 4 + [self.delete, self.spoil, self.empty, self.mount, self.release]
        self.chance.choice(events)(self.chance.choice(self.FILES))

    def edit(self, name):
        self.serial += 1
        ids = [f"{Path(name).stem}{n}" for n in self.chance.sample(range(5), 3)]
        text = self.chance.choice(["x", f"x {self.serial}"])
        content = {
            ".jsonl": "".join(line(id, text) for id in ids),
            ".csv": "id,text\n" + "".join(f"{id},{text}\n" for id in ids),
            ".md": text,
        }
        write({f"current/{name}": content[Path(name).suffix]})

    def delete(self, name):
        Path("current", name).unlink(missing_ok=True)

    def spoil(self, name):
        self.edit(name)
        bad = [f'{{"id": "{Path(name).stem}9", "text": {{}}}}\n', "a,b,c\n", '{"id": "cut']
        with open(f"current/{name}", "a") as file:
            file.write("\0" * 50 if name.endswith(".md") else self.chance.choice(bad))

    def empty(self, name):
        write({f"current/{name}": ""})

    def mount(self, name):
        """Takes its folder away, or brings it back."""
        folder = Path("current", name).parent.resolve()
        away = Path(f"away-{folder.name}")
        folder.mkdir(parents=True, exist_ok=True)
        if away.exists():
            shutil.rmtree(folder)
            away.rename(folder)
        else:
            folder.rename(away)
            folder.mkdir()

    def release(self, _=None):
        self.serial += 1
        old = Path("current").resolve()
        os.mkdir(f"v{self.serial}")
        point("current", f"v{self.serial}")
        for name in self.chance.sample(self.FILES, 4):
            self.edit(name)
        if old.name != "current" and self.chance.random() < 0.5:
            shutil.rmtree(old)


@pytest.mark.parametrize("seed", range(6))
def test_after_any_history_the_index_is_a_fresh_one_but_for_what_failed(retriever, seed):
    history, before = History(seed), {}
    for _ in range(25):
        failed = sync(retriever, "current").failed
        fresh = HybridRetriever(model=None)
        sync(fresh, "current")
        actual, expected = documents(retriever), documents(fresh)

        assert actual.items() >= expected.items()
        for id in actual.keys() - expected.keys():
            source = actual[id][0]
            assert any(f"{source}/".startswith(f"{name}/") for name in failed), (id, failed)
            assert actual[id] == before[id]
        for id, (source, _) in before.items():
            if has_had_an_accident(Path(source)):
                assert id in actual

        before = actual
        for _ in range(history.chance.randint(1, 3)):
            history.step()


def has_had_an_accident(file):
    """Whether it is empty, cut off or zeroed, or lies under a folder with no files."""
    if file.exists():
        return not file.stat().st_size or file.read_text().endswith(("cut", "\0"))
    folder = next(folder for folder in file.parents if folder.exists())
    return not any(path.is_file() for path in folder.rglob("*"))


@pytest.mark.parametrize(
    ("name", "full", "message"),
    [
        ("a.csv", "id,text\n1,x\n2,x\n", "Connection refused\nIs the server x running?\n"),
        ("a.csv", "part,bin\nx,1\nx,2\n", "psql: error: no server, port 5432\nIs it up?\n"),
        ("a.json", f"[{line('1')},{line('2')}]", '{"status": 500, "body": "x failed"}'),
        ("a.json", '[{"a": "x"}, {"a": "x"}]', '{"errors": [{"description": "x expired"}]}'),
        ("a.csv", "id,text\n1,x\n", "<html><body><h1>502 Bad gateway x</h1></body></html>\n"),
        ("a.jsonl", line("1"), "502 Bad gateway"),
        ("a.json", f"[{line('1')}]", '{"message": "x Bad gateway"}'),
        ("a.md", "x", "<!DOCTYPE html><html><body>x Sign in</body></html>"),
    ],
)
def test_an_error_message_that_passes_for_records_removes_nothing(retriever, name, full, message):
    write({name: full})
    sync(retriever, name)
    before = documents(retriever)
    write({name: message})
    assert list(sync(retriever).failed) == [name]
    assert documents(retriever) == before


def rows(count, start=0, has_ids=True):
    numbers = range(start, start + count)
    ids = ({"id": f"r{n}"} if has_ids else {} for n in numbers)
    return "".join(
        json.dumps(id | {"text": f"x {n}"}) + "\n" for id, n in zip(ids, numbers, strict=True)
    )


@pytest.mark.parametrize("has_ids", [True, False])
@pytest.mark.parametrize(
    ("had", "left", "waits"), [(30, 14, True), (30, 15, False), (12, 1, True), (11, 1, False)]
)
def test_a_large_deletion_from_a_file_waits_for_a_yes(retriever, had, left, waits, has_ids):
    write({"docs/a.jsonl": rows(had, 0, has_ids), "docs/b.jsonl": rows(100, 100)})
    sync(retriever, "docs")
    before = documents(retriever)
    write({"docs/a.jsonl": rows(left, had - left, has_ids)})
    for _ in range(2 * waits):
        assert "allow_deletes=True" in sync(retriever).failed["docs/a.jsonl"]
        assert documents(retriever) == before
    assert not sync(retriever, allow_deletes=waits).failed
    assert (len(retriever), sync(retriever).files_read) == (100 + left, 0)


@pytest.mark.parametrize("accident", ["files", "rows", "exclude", "link"])
def test_a_large_deletion_from_a_source_waits_for_a_yes(retriever, accident):
    write({f"docs/sub/{n}.jsonl": rows(4, 4 * n) for n in range(6)} | {"docs/a.md": "x"})
    sync(retriever, "docs")
    if accident == "rows":
        write({f"docs/sub/{n}.jsonl": rows(1, 4 * n) for n in range(6)})
    elif accident != "exclude":
        os.rename("docs/sub", "away")
    if accident == "link":
        point("docs/sub", "../away")
    result = sync(retriever, exclude=["sub"] * (accident == "exclude"))
    assert (list(result.failed), len(retriever)) == (
        ["docs/sub" if accident == "link" else "docs"],
        25,
    )
    assert sync(retriever, allow_deletes=True).removed == (18 if accident == "rows" else 24)


def test_an_ordinary_night_needs_no_option(retriever):
    write({f"docs/old/{n}.md": f"x note {n}" for n in range(40)} | {"docs/a.jsonl": rows(40)})
    write({"docs/old/b.jsonl": rows(30, 100), "docs/old/c.jsonl": rows(30, 200, has_ids=False)})
    sync(retriever, "docs")
    os.rename("docs/old", "docs/new")
    os.remove("docs/new/0.md")
    write({"docs/new/1.md": "x edited", "docs/new/c.jsonl": rows(30, 201, has_ids=False)})
    write({"docs/a.jsonl": rows(5), "docs/split.jsonl": rows(33, 7)})
    assert not sync(retriever).failed
    fresh = HybridRetriever(model=None)
    sync(fresh, "docs")
    assert documents(retriever) == documents(fresh)


@pytest.mark.parametrize(("end", "after"), [("\n", ""), ("", ""), ("\n", "\nERROR: timed out\n")])
def test_a_row_that_may_be_cut_off_is_not_taken(retriever, end, after):
    whole = "id,text,tenant\n1,x,t1\n2,x plan,t12\n3,x more,t12" + end
    write({"a.csv": whole})
    sync(retriever, "a.csv")
    before = list(map(retriever.get, "123"))
    for row in ("plan", "more"):
        for cut in range(whole.index(row), whole.index(row) + 8):
            write({"a.csv": whole[:cut] + after})
            assert sync(retriever).failed, whole[:cut]
            assert list(map(retriever.get, "123")) == before


def test_a_table_with_no_last_line_end_can_be_edited(retriever):
    for content in ("a,x 1\nb,x long", "a,x 1\nb,x new", "b,x new\nc,x 3", "b,x 2\nc,x 3\nd,x"):
        write({"a.csv": f"id,text\n{content}"})
        assert not sync(retriever, "a.csv").failed
        assert "\n".join(f"{id},{retriever.get(id).text}" for id in retriever.ids()) == content


def test_records_can_be_numbered_on_purpose(retriever):
    write({"a.jsonl": line("1") + line("2")})
    sync(retriever, "a.jsonl")
    write({"a.jsonl": line("1")})
    assert not sync(retriever, "a.jsonl", id_column=None).failed
    assert list(documents(retriever)) == ["a.jsonl#1"]


def test_the_oldest_of_many_exports_can_be_deleted(retriever):
    write({f"docs/{day}.jsonl": rows(20, 20 * day) for day in range(3)})
    sync(retriever, "docs")
    os.remove("docs/0.jsonl")
    assert (sync(retriever).failed, len(retriever)) == ({}, 40)
    os.remove("docs/1.jsonl")
    write({"docs/3.jsonl": rows(2, 20)})  # its successor, cut at a line end
    assert (list(sync(retriever).failed), len(retriever)) == (["docs/1.jsonl"], 40)


def test_a_cut_row_is_not_taken_from_an_export_with_a_new_name(retriever):
    write({"docs/1.csv": "id,text,tenant\na,x,t1\nb,x,t12\n"})
    sync(retriever, "docs")
    os.remove("docs/1.csv")
    write({"docs/2.csv": "id,text,tenant\na,x,t1\nb,x,t1"})
    assert "cut off" in sync(retriever).failed["docs/2.csv"]
    assert list(retriever.ids({"tenant": "t1"})) == ["a"]


def test_a_yes_lets_deletions_through_beside_a_bad_line(retriever):
    write({"a.jsonl": line("a") + line("b")})
    sync(retriever, "a.jsonl")
    write({"a.jsonl": line("a") + "timed out\n"})
    assert (sync(retriever).removed, sync(retriever, allow_deletes=True).removed) == (0, 1)


@pytest.mark.parametrize("has_ids", [True, False])
@pytest.mark.parametrize("successor", ["", "502 Bad gateway", '{"error": "x"}', 2])
def test_an_export_that_is_named_by_date_is_judged_with_its_successor(
    retriever, successor, has_ids
):
    write({"docs/mon.jsonl": rows(30, 0, has_ids), "docs/sub/other.jsonl": rows(100, 100)})
    sync(retriever, "docs")
    os.remove("docs/mon.jsonl")
    write({"docs/tue.jsonl": rows(2, 0, has_ids) if successor == 2 else successor})
    for _ in range(2):
        assert "allow_deletes=True" in sync(retriever).failed["docs/mon.jsonl"]
        assert retriever.search("29")
    os.remove("docs/tue.jsonl")
    write({"docs/wed.jsonl": rows(29, 0, has_ids)})
    assert (sync(retriever).failed, len(retriever)) == ({}, 129)
    os.remove("docs/wed.jsonl")
    write({"docs/thu.jsonl": rows(20, 50, has_ids)})
    assert (sync(retriever).failed, len(retriever)) == ({}, 120)


@pytest.mark.parametrize("header", ["id,text,acl", "id,text,Year"])
def test_a_column_leaves_most_records_only_after_a_yes(retriever, header):
    body = "".join(f"\n{n},x {n},hr" for n in range(11)) + "\n"
    write({"a.csv": "id,text,Access" + body})
    sync(retriever, "a.csv")
    write({"a.csv": header + body})
    for _ in range(2):
        assert "lost the column 'Access'" in sync(retriever).failed["a.csv"]
        assert retriever.count({"access": "hr"}) == 11
    assert sync(retriever, allow_deletes=True).updated == 11
    assert not sync(retriever).failed


def test_a_field_that_few_records_had_can_go(retriever):
    write({"a.jsonl": '{"id": "r0", "text": "x", "flag": 1}\n' + rows(20, 1)})
    sync(retriever, "a.jsonl")
    write({"a.jsonl": rows(21)})
    assert (sync(retriever).failed, retriever.count({"flag": 1})) == ({}, 0)


def test_a_table_with_no_rows_is_named(retriever):
    write({"a.csv": "502 Bad gateway\n"})
    assert "no row follows" in sync(retriever, "a.csv").notes["a.csv"][0]


def test_an_option_can_rename_a_column(retriever):
    write({"a.csv": "id,text,Größe\n" + "".join(f"{n},x,4\n" for n in range(11))})
    sync(retriever, "a.csv", encoding="cp1252")
    assert not sync(retriever, "a.csv", encoding="utf-8").failed
    assert retriever.count({"Größe": 4}) == 11


def table(count=24, header="id,text,access", cell=lambda n: "hr"):
    """With the columns of `header`, of which `name` stands for a table that has no text column."""
    cells = ({"id": n, "text": f"x {n}", "name": f"x {n}", "year": 1} for n in range(count))
    names = header.split(",")
    body = (",".join(str(row.get(name, cell(row["id"]))) for name in names) for row in cells)
    return "\n".join([header, *body, ""])


@pytest.mark.parametrize("name", ["a.csv", "b.csv", "new/a.csv"])
@pytest.mark.parametrize("start", ["id,text", "text", "name,year"])
@pytest.mark.parametrize(("count", "end"), [(3, ""), (24, ",acl"), (24, ",access")])
def test_a_key_leaves_most_records_only_after_a_yes(retriever, name, start, count, end):
    write({"docs/a.csv": table(count, f"{start},access")})
    sync(retriever, "docs")
    os.remove("docs/a.csv")
    write({f"docs/{name}": table(count + 1, start + end, lambda n: "")})
    for _ in range(2):
        assert "'access'" in sync(retriever).failed[f"docs/{name}"]
        assert retriever.count({"access": "hr"}) == len(retriever) == count
    assert not sync(retriever, allow_deletes=True).failed
    assert (retriever.count({"access": "hr"}), len(retriever)) == (0, count + 1)


def test_cells_that_are_emptied_late_in_a_long_export_wait_too(retriever, monkeypatch):
    monkeypatch.setattr(lost_keys, "JUDGED_TOGETHER", 20)
    write({"a.csv": table(60)})
    sync(retriever, "a.csv")
    write({"a.csv": table(60, cell=lambda n: "hr" * (n < 20))})
    for _ in range(2):
        assert (list(sync(retriever).failed), retriever.count({"access": "hr"})) == (["a.csv"], 60)


@pytest.mark.parametrize("above", ["<!-- generated -->\n", "<<<<<<< HEAD\n", None])
@pytest.mark.parametrize("head", ["---\naccess: hr\n---\n", "+++\naccess = 'hr'\n+++\n"])
@pytest.mark.parametrize("name", ["docs/a.md", "docs/b.md"])
def test_front_matter_leaves_only_after_a_yes(retriever, name, head, above):
    write({"docs/a.md": head + "x"})
    sync(retriever, "docs")
    os.remove("docs/a.md")
    write({name: f"{above}{head}x" if above else "x"})
    for _ in range(2):
        assert "front matter" in sync(retriever).failed[name]
        assert retriever.count({"access": "hr"}) == len(retriever) == 1
    assert "'access'" in sync(retriever, allow_deletes=True).notes[name][0]


def test_a_value_that_few_records_have_is_emptied_only_after_a_yes(retriever):
    whole = table(60, cell=lambda n: "hr" if n < 11 else "all")
    write({"a.csv": whole})
    sync(retriever, "a.csv")
    write({"a.csv": whole.replace(",hr", ",")})
    assert (list(sync(retriever).failed), retriever.count({"access": "hr"})) == (["a.csv"], 11)
    write({"a.csv": whole.replace(",hr", ",people")})
    assert sync(retriever).updated == 11


@pytest.mark.parametrize(
    ("name", "before", "after", "key"),
    [
        ("a.md", "---\ntitle: A\ndraft: true\n---\nx", "---\ntitle: A\n---\nx", "draft"),
        ("a.md", "---\ntags: [a]\n---\nx", "---\n---\nx", "tags"),
        ("a.md", "---\ntags: [a, b]\n---\nx", "---\ntags: [a]\n---\nx", None),
        ("a.md", "---\ntitle: A\n---\nx", "x", None),
        ("a.csv", table(), table(cell=lambda n: "hr" * (n != 5)), "access"),
        ("a.csv", table(), table(cell=lambda n: "hr" if n != 5 else "all"), None),
        ("a.csv", table(), table(20).removesuffix("r\n") + "\n", "access"),
        ("a.csv", table(), table().removesuffix("r\n") + "ERROR: timed out\n", "access"),
        ("a.jsonl", '{"text": "x", "metadata": {"acl": 1}}', '{"text": "x"}', "acl"),
    ],
    ids=range(9),
)
def test_what_may_be_an_edit_goes_through_and_is_named(retriever, name, before, after, key):
    write({name: before})
    sync(retriever, name)
    write({name: after})
    result = sync(retriever)
    assert (result.failed, result.updated) == ({}, 1)
    assert repr(key) in result.notes[name][0] if key else not result.notes


def test_numbered_records_that_shift_lose_no_key(retriever):
    whole = table(90, "text,flag", lambda n: "y" * (n % 3 == 0))
    write({"docs/a.csv": whole, "docs/b.csv": whole.replace("flag", "mark")})
    sync(retriever, "docs")
    write({"docs/a.csv": whole.replace("x 0,y\n", "")})
    for folder in ("new", None):
        result = sync(retriever)
        assert (result.failed, result.notes, len(retriever)) == ({}, {}, 179)
        if folder:
            os.renames("docs", "away")
            os.renames("away", f"docs/{folder}")
