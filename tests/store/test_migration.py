"""Indexes that releases 0.1 and 0.2 synced, and in which `add` then restricted some documents.

Each was built in /project/kb from the `FILES` beside it, and has `loose.py` and a book through
`add`. In format 2, docs/hr is a source with metadata.
"""

import os
import shutil
from pathlib import Path

import pytest
from reading import tree

from hybrid_retriever import HybridRetriever, cli
from hybrid_retriever.errors import InputError
from hybrid_retriever.readers import read
from hybrid_retriever.sync import forget, sync

FIXTURES = Path(__file__).parents[1] / "fixtures"
FILES = {
    "docs/open.md": "# Canteen\n\nSoup at noon.\n",
    "docs/edited.md": "Secret merger.\n",
    "docs/hr/pay.md": "Secret pay.\n",
    "docs/rows.csv": "id,text,source\nr1,Open row,web\nr2,Secret row,web\n",
    "loose.py": "def f():\n    return 'gasket'\n",
}
IDS = ["book", "docs/edited.md", "docs/hr/pay.md", "docs/open.md", "loose.py", "r1", "r2"]


@pytest.fixture(params=[1, 2])
def old(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tree(tmp_path, FILES)
    shutil.copytree(FIXTURES / f"synced-format-{request.param}", "kb")
    with HybridRetriever("kb") as retriever:
        yield retriever


def secrets(retriever):
    """How many the index has, and how many of them an outsider finds."""
    filters = None, {"access": {"$ne": "hr"}}
    return [len(retriever.search("secret", filter=filter)) for filter in filters]


def test_it_is_whole_before_and_after_its_first_write(old):
    for _ in range(2):
        assert (list(old.ids()), secrets(old)) == (IDS, [3, 0])
        links = [old.search(word)[0].link for word in ("soup", "gasket", "novel")]
        assert links == ["docs/open.md#canteen", "loose.py#L1-L2", None]
        assert old.get("loose.py").origin == next(read("loose.py")).origin
        assert cli.run(["info", "--index", "kb"]) == 0 and HybridRetriever.check("kb") == []
        assert old.add(old.get("loose.py")).unchanged == 1
    with pytest.raises(InputError, match="only a sync"):
        old.delete("docs/edited.md")


def test_a_sync_keeps_what_add_gave_until_the_user_names_it(old):
    tree(Path(), {"docs/open.md": "Stew at noon.\n"})
    for _ in range(2):
        assert sync(old).failed.keys() >= {"docs/edited.md", "docs/rows.csv"}
        assert secrets(old) == [3, 0]
    assert old.search("stew")
    sync(old, ["docs/edited.md", "docs/hr", "docs/rows.csv"], metadata={"access": "hr"})
    assert (sync(old).failed, list(old.ids()), secrets(old)) == ({}, IDS, [3, 0])
    assert list(old.ids({"source": "docs/rows.csv"})) == ["r1", "r2"]
    sync(old, "docs/edited.md", metadata={})
    assert secrets(old) == [3, 1]


def test_a_move_before_the_first_sync_shows_no_secret(old):
    os.rename("docs/edited.md", "docs/renamed.md")
    os.rename("docs/hr", "docs/people")
    shutil.copy("docs/rows.csv", "docs/copy.csv")
    assert sync(old).failed.keys() >= {"docs/renamed.md", "docs/people/pay.md", "docs/copy.csv"}
    assert secrets(old)[1] == 0


def test_an_edited_document_goes_with_its_file(old):
    os.remove("docs/edited.md")
    assert "docs/edited.md" not in sync(old).failed and "docs/edited.md" not in old
    assert forget(old, "docs") == 4


def test_an_error_page_on_the_first_night_is_only_reported(old):
    tree(Path(), {"docs/rows.csv": "<html><body><h1>502 Bad gateway</h1></body></html>\n"})
    assert "docs/rows.csv" in sync(old).failed
    assert list(old.ids()) == IDS
