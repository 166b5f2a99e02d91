import logging
import os
import random
import shutil
import subprocess
from contextlib import suppress
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from reading import tree

from hybrid_retriever import HybridRetriever
from hybrid_retriever.readers import folders, read
from hybrid_retriever.sync import sync


def test_a_file_named_as_a_secret_is_read_only_by_name(tmp_path, caplog):
    secrets = ["credentials.json", "Secrets.prod.YAML", "client_secret_1.json", "passwords.txt"]
    others = ["secretary.yaml", "secrets.md", "secrets.py", "secrets.rst.txt"]
    tree(tmp_path, dict.fromkeys(secrets + others, '{"key": "hunter2"}'))
    assert [document.id.split("/")[1] for document in read(tmp_path)] == others
    assert all(name in caplog.text for name in secrets)
    assert len(list(read(tmp_path / secrets[0]))) == 1


def test_a_walk_takes_only_what_belongs_in_a_prompt(tmp_path):
    left_out = [".env", ".git/a.md", "key.pem", "out/a.md", "sub/draft.md", "a.tmp.md", "old/a.md"]
    left_out += ["node_modules/a.js", "kb/catalogue.sqlite", "kb/a.txt", "sub/old/a.md"]
    root = tmp_path / "project"
    tree(root, dict.fromkeys([*left_out, "README", "sub/A.MD", "keep.tmp.md"], "text"))
    tree(
        root, {".gitignore": "out/\n*.tmp.md\n!keep.*\n!.env\n[z-a\n", "sub/.gitignore": "draft.md"}
    )
    tree(tmp_path, {"outside/secret.md": "secret", ".gitignore": "README\n"})
    (root / "folder").symlink_to(tmp_path / "outside")
    (root / "file.md").symlink_to(tmp_path / "outside/secret.md")
    (root / "env.txt").symlink_to(".env")
    os.mkfifo(root / "pipe.txt")

    documents = list(read(root, exclude=["", "[z-a]", "old/"]))
    assert [d.id for d in documents] == [
        "project/README",
        "project/keep.tmp.md",
        "project/sub/A.MD",
    ]
    assert documents[2].metadata == {
        "source": "project/sub/A.MD",
        "format": "markdown",
        "folder": ["project", "project/sub"],
        "modified": datetime.fromtimestamp(int((root / "sub/A.MD").stat().st_mtime), UTC),
    }
    assert "project/out/a.md" in [d.id for d in read(root, gitignore=False)]
    assert [d.id for d in read(root / "sub", exclude="/old")] == ["sub/A.MD"]


def test_a_folder_goes_on_after_a_bad_file(tmp_path, caplog):
    tree(tmp_path / "docs", {"a.pdf": "not a PDF", "b.md": "Fine.", "empty.md": " \n"})
    with suppress(OSError):  # some file systems refuse such a name
        (tmp_path / "docs" / os.fsdecode(b"caf\xe9.md")).write_text("")
    with caplog.at_level(logging.WARNING):
        assert [document.id for document in read(tmp_path / "docs")] == ["docs/b.md"]
    assert "docs/a.pdf: it is damaged" in caplog.text


def ids(root, **options):
    return {document.id.partition("/")[2] for document in read(root, **options)}


def test_a_name_that_is_not_utf8_is_indexed(tmp_path):
    try:
        tree(tmp_path, {os.fsdecode(b"d\xe9j\xe0/caf\xe9.md"): "text"})
    except OSError:
        pytest.skip("this file system refuses such a name")
    assert ids(tmp_path) == {r"d\xe9j\xe0/caf\xe9.md"}


@pytest.mark.parametrize(
    "gitignore", [b"# caf\xe9\nprivate.md\n", b"\xef\xbb\xbfprivate.md\r\n", b"[z-a\nprivate.md  "]
)
def test_a_gitignore_holds_however_it_was_saved(tmp_path, gitignore):
    tree(tmp_path, {".gitignore": gitignore, "d/private.md": "text", "d/a.md": "text"})
    assert (ids(tmp_path), ids(tmp_path / "d")) == ({"d/a.md"}, {"a.md"})


def test_exclude_can_make_an_exception_to_itself_only(tmp_path):
    tree(tmp_path, dict.fromkeys(["a.md", "keep.md", "d/keep.md", "b.txt", "c.txt"], "text"))
    tree(tmp_path, {".gitignore": "c.txt"})
    assert ids(tmp_path, exclude=["*.md", "!keep.md", "!c.txt"]) == {
        "keep.md",
        "d/keep.md",
        "b.txt",
    }


@pytest.mark.skipif(not shutil.which("git"), reason="git is the oracle")
def test_a_walk_ignores_what_git_does(tmp_path):
    places = ["", "a/", "b/", "a/a/", "a/b/", "b/a/b/"]
    tree(tmp_path, {at + name: "text" for at in places for name in ("a.md", "b.txt", "#a b.md")})
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    parts = ["a", "b", "*", "**", "*.md", "?.txt", "[ab].*", "[!a]*", r"\#*", "#*", r"*\ b.md"]
    chance = random.Random(0)

    def pattern():
        body = "/".join(chance.choices(parts, k=chance.choice([1, 1, 2, 3])))
        return chance.choice(["", "", "!", "/", "!/"]) + body + chance.choice(["", "", "/", " "])

    for _ in range(150):
        files = (".gitignore", "a/.gitignore", ".git/info/exclude")
        rules = {file: "\n".join(pattern() for _ in range(3)) for file in files}
        tree(tmp_path, rules)
        command = ["git", "-c", "core.excludesFile=", "ls-files", "-z", "-o", "--exclude-standard"]
        listed = subprocess.check_output(command, cwd=tmp_path, text=True).split("\0")[:-1]
        assert ids(tmp_path) == set(listed) - set(files), rules


def synced(root, **options):
    retriever = HybridRetriever(model=None)
    return retriever, sync(retriever, root, **options)


def test_a_sync_names_all_that_it_leaves_out(tmp_path):
    left_out = [".env", "#recycle/a.md", "@Recycle/a.md", "a.bin", "ignored.md", "old/a.md"]
    tree(tmp_path / "d", dict.fromkeys([*left_out, "a.md"], "text") | {".gitignore": "ignored.md"})
    (tmp_path / "d/link").symlink_to(tmp_path)
    retriever, result = synced(tmp_path / "d", exclude="old")
    names = {name.partition("/")[0] for name in [*left_out, ".gitignore", "link"]}
    assert (list(retriever.ids()), set(result.skipped)) == (["d/a.md"], {f"d/{n}" for n in names})
    assert "it is a link" in result.notes["d/link"][0]


def test_a_kubernetes_volume_is_read(tmp_path):
    tree(tmp_path, {"..2025_01_01/a.md": "text", "..2025_01_01/sub/b.md": "text"})
    for link, target in {
        "..data": "..2025_01_01",
        "a.md": "..data/a.md",
        "sub": "..data/sub",
    }.items():
        (tmp_path / link).symlink_to(target)
    assert ids(tmp_path) == {"a.md", "sub/b.md"}


@pytest.mark.parametrize(("stored", "typed"), [("e\u0301", "é"), ("é", "e\u0301")])
def test_paths_compare_in_any_unicode_form(tmp_path, stored, typed):
    tree(tmp_path / "d", {f"Priv{stored}/pay.md": "secret", "a.md": "open"})
    assert ids(tmp_path / "d", exclude=f"Priv{typed}/") == {"a.md"}
    retriever, _ = synced(tmp_path / "d")
    for key, path in (("folder", f"d/Priv{typed}/"), ("source", f"d/Priv{typed}/pay.md")):
        assert list(retriever.ids({key: {"$ne": path}})) == ["d/a.md"]
        assert retriever.scoped({key: path}).get(f"d/Priv{stored}/pay.md")
    sync(retriever, tmp_path / f"d/Priv{typed}", metadata={"access": "hr"})
    assert (len(retriever), retriever.count({"access": "hr"})) == (2, 1)


def test_folders_that_differ_in_case_stay_apart_where_the_disk_tells_them_apart(tmp_path):
    tree(tmp_path / "d", {"HR/a.md": "upper", "hr/b.md": "lower"})
    if len(os.listdir(tmp_path / "d")) == 1:
        pytest.skip("this file system ignores case")
    assert list(synced(tmp_path / "d")[0].ids({"folder": "d/hr"})) == ["d/hr/b.md"]
    assert ids(tmp_path / "d", exclude="hr") == {"HR/a.md"}


def test_paths_compare_in_any_case_where_the_disk_ignores_it(tmp_path, monkeypatch):
    tree(tmp_path / "docs", {"HR/pay.md": "secret", "open.md": "open"})
    real = {str(path).lower(): path for path in tmp_path.rglob("*")}

    def caseless(call):
        return lambda path, **options: call(real.get(str(path).lower(), path), **options)

    for name in ("stat", "lstat", "scandir", "listdir"):
        monkeypatch.setattr(os, name, caseless(getattr(os, name)))
    assert ids(tmp_path / "docs", exclude="hr/") == {"open.md"}
    retriever, _ = synced(tmp_path / "docs")
    sync(retriever, tmp_path / "docs/hr", metadata={"access": "hr"})
    assert not sync(retriever).failed
    for filter in ({"access": {"$ne": "hr"}}, {"folder": {"$ne": "docs/hr"}}):
        assert list(retriever.ids(filter)) == ["docs/open.md"]
    assert list(retriever.ids({"folder": "DOCS/hr"})) == ["docs/HR/pay.md"]


def test_git_may_be_set_to_ignore_case(tmp_path):
    tree(tmp_path, {".gitignore": "hr/", "HR/pay.md": "secret", "a.md": "open"})
    tree(tmp_path, {".git/config": "[core]\n\tignoreCase = true\n"})
    assert ids(tmp_path) == {"a.md"}


def test_a_junction_is_a_link():
    status = SimpleNamespace(st_reparse_tag=folders.JUNCTION)
    entry = SimpleNamespace(is_symlink=bool, is_dir=lambda: True, stat=lambda **_: status)
    assert folders._is_link(entry)


@pytest.mark.parametrize("lead", ["./", "docs/", "./docs/", "site/docs/", "{}/site/docs/"])
def test_exclude_takes_a_path_as_a_shell_completes_it(tmp_path, lead):
    tree(tmp_path / "site/docs", dict.fromkeys(["hr/a.md", "hr/open.md", "b/hr/c.md"], "x"))
    lead = lead.format(tmp_path)
    found = read(tmp_path / "site/docs", exclude=[f"{lead}hr/*", f"!{lead}hr/open.md"])
    assert [each.id for each in found] == ["docs/b/hr/c.md", "docs/hr/open.md"]


def test_exclude_names_a_subfolder_before_the_source_of_that_name(tmp_path):
    tree(tmp_path / "app", dict.fromkeys(["app/tests/a.md", "tests/b.md"], "x"))
    assert [each.id for each in read(tmp_path / "app", exclude="app/tests")] == ["app/tests/b.md"]
