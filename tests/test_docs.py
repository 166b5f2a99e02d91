"""Runs each page's examples, top to bottom, and follows its links."""

import re
import shlex
import sys
import types
from pathlib import Path

import pytest

from hybrid_retriever.cli.app import run

ROOT = Path(__file__).parent.parent
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^(?:\$ )?hybrid-retriever (.*)", re.MULTILINE)
SCORE = re.compile(r"0\.\d+")  # differs a little between processors
LINK = re.compile(r"\]\((?!https?:)([^)#]*)(?:#([^)]+))?\)")
WITH_EXAMPLES = [name for name, page in PAGES.items() if EXAMPLE.search(page.read_text("utf-8"))]


@pytest.mark.parametrize("name", [name for name in WITH_EXAMPLES if name != "guide.md"])
def test_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    for example in EXAMPLE.findall(PAGES[name].read_text("utf-8")):
        exec(compile(example, name, "exec"), vars(module))


def test_the_guide_runs_and_prints_what_it_shows(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names, printed = {}, ""
    for language, block in BLOCK.findall(PAGES["guide.md"].read_text("utf-8")):
        if language == "python":
            exec(compile(block, "guide.md", "exec"), names)
        elif language == "text":
            assert SCORE.sub("", printed).split() == SCORE.sub("", block).split()
        for command in COMMAND.findall(block):
            # A console's commands run for ever or for minutes, so only their flags are checked.
            only_parse = ["--help"] if language == "console" else []
            assert run([*shlex.split(command, comments=True), *only_parse]) == 0, command
        printed = capsys.readouterr().out


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    for path, anchor in LINK.findall(PAGES[name].read_text("utf-8")):
        target = PAGES[name].parent / path if path else PAGES[name]
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
