"""Exports are cut at any byte, and folders are moved, copied, linked and emptied, at random."""

import csv
import io
import json
import os
import random
import shutil
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest
from reading import tree

from hybrid_retriever import HybridRetriever
from hybrid_retriever.sync import run, sync

FORMATS = ["csv", "tsv", "jsonl", "json"]
OUTSIDERS = [{"access": {"$ne": "hr"}}, {"access": "h"}]  # "h" is what a cut leaves of "hr"


@pytest.fixture
def retriever(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(run, "CLOCK_TICK", 0)  # so that files which were just written get stamps
    return HybridRetriever(model=None)


def export(format, records):
    if format == "json":
        return json.dumps(records, indent=0).encode()
    if format == "jsonl":
        return "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in records).encode()
    out = io.StringIO()
    writer = csv.DictWriter(out, list(records[0]), delimiter="," if format == "csv" else "\t")
    writer.writeheader()
    writer.writerows(records)
    return out.getvalue().encode()


def records(name, count, has_ids, has_column=True):
    """With a column `access`, every other one is secret. Without it, all are."""
    for n in range(count):
        is_secret = n % 2 or not has_column
        text = f"secret {name}{n},\nsecret é, secret" if is_secret else f"open {name}{n}"
        access = {"access": "hr" if is_secret else "h"} if has_column else {}
        yield ({"id": f"{name}{n}"} if has_ids else {}) | {"text": text} | access


def assert_no_secret_is_shown(retriever, story):
    for filter in OUTSIDERS:
        shown = [retriever.get(id) for id in retriever.ids(filter)]
        assert not [each for each in shown if "secr" in each.id + each.text], story


def texts_by_file(retriever):
    documents = map(retriever.get, retriever.ids())
    return Counter((each.origin.path, each.text) for each in documents)


def assert_nothing_large_is_removed(before, after, story):
    """A text that is still in the index has only moved. A whole file may be deleted."""
    kept = {text for _, text in after}
    files = {file for file, _ in before}
    for prefix in [*files, "docs/", "docs/hr/"]:
        had = [text for file, text in before.elements() if file.startswith(prefix)]
        lost = sum(text not in kept for text in had)
        is_deleted = prefix in files and lost == len(had) and not os.path.lexists(prefix)
        assert lost <= max(10, len(had) / 2) or is_deleted, (prefix, story)


@pytest.mark.parametrize("has_ids", [True, False])
@pytest.mark.parametrize("format", FORMATS)
def test_an_export_that_is_cut_at_any_byte(retriever, format, has_ids):
    name, whole = f"docs/a.{format}", export(format, list(records("r", 24, has_ids)))
    chance = random.Random(0)
    ends = [*chance.sample(range(len(whole)), 25), *range(len(whole) - 45, len(whole))]
    for end in ends:
        tree(Path(), {name: whole})
        assert not sync(retriever, "docs").failed
        before = texts_by_file(retriever)
        tree(Path(), {name: whole[:end]})
        sync(retriever)
        assert_no_secret_is_shown(retriever, whole[:end])
        assert_nothing_large_is_removed(before, texts_by_file(retriever), whole[:end])
        assert texts_by_file(retriever) <= before, whole[:end]  # no half record


class Accidents:
    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.story = []

    def happen(self):
        event = self.chance.choice(
            [self.cut, self.move, self.move, self.copy, self.link, self.empty]
        )
        paths = sorted(Path("docs").rglob("*"))
        folders = [Path("docs"), *(each for each in paths if each.is_dir())]
        path, folder = self.chance.choice(paths or folders), self.chance.choice(folders)
        target = folder / f"n{len(self.story)}{path.suffix}"
        if path.exists() and not target.resolve().is_relative_to(path.resolve()):
            self.story.append((event.__name__, str(path), str(target)))
            event(path, target)

    def cut(self, path, _):
        if path.suffix[1:] in FORMATS and (content := path.read_bytes()):
            path.write_bytes(content[: self.chance.randrange(len(content))])

    def move(self, path, target):
        path.rename(target)
        if target.is_dir() and self.chance.random() < 0.5:
            path.mkdir()

    def copy(self, path, target):
        shutil.copytree(path, target, symlinks=True) if path.is_dir() else shutil.copy(path, target)

    def link(self, path, target):
        if self.chance.random() < 0.5:
            target.symlink_to(path.resolve())
        else:  # it moves to another disk
            path.symlink_to(path.rename(target.name).resolve())

    def empty(self, path, _):
        if path.is_file():
            path.write_text("")
        elif not path.is_symlink():
            shutil.rmtree(path)
            path.mkdir()


@pytest.mark.parametrize("seed", range(int(os.environ.get("SYNC_HISTORIES", 16))))
def test_after_any_history_no_secret_is_shown_and_nothing_large_is_lost(retriever, seed):
    accidents = Accidents(seed)
    chance = accidents.chance
    files = {"docs/open/head.md": "---\naccess: hr\n---\nsecret head"}
    files |= {f"docs/open/{n}.md": f"open note {n}" for n in range(14)}
    files |= {
        f"docs/hr/{folder}{n}.md": f"secret {folder}{n}" for folder in ("", "a/") for n in range(6)
    }
    for folder, has_column in (("hr", False), ("open", True)):
        for format in chance.sample(FORMATS, 2):
            rows = list(records(folder + format, 24, chance.random() < 0.5, has_column))
            files[f"docs/{folder}/rows.{format}"] = export(format, rows)
    tree(Path(), files)
    sources = [("docs", chance.choice([None, {"tenant": 1}])), ("docs/hr", {"access": "hr"})]
    for source, metadata in chance.sample(sources, 2):
        sync(retriever, source, metadata=metadata)

    def interrupt(*_):
        if chance.random() < 0.1:
            raise KeyboardInterrupt

    for _ in range(12):
        for _ in range(chance.randint(1, 2)):
            accidents.happen()
        before = texts_by_file(retriever)
        with suppress(KeyboardInterrupt):
            sync(retriever, progress=interrupt)
        assert_no_secret_is_shown(retriever, accidents.story)
        assert_nothing_large_is_removed(before, texts_by_file(retriever), accidents.story)
