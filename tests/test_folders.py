import logging
import os
from contextlib import suppress

from reading import tree

from hybrid_retriever.readers import read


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
