import json
import re
import runpy
from pathlib import Path

import nbformat
import pytest

FOLDER = Path(__file__).parents[1] / "notebooks"
execute = runpy.run_path(str(FOLDER / "render.py"))["execute"]

# What each notebook's prose relies on, as patterns in its output, and its number of plots.
CLAIMS = {
    "1-quick-start.ipynb": (
        0,
        r"money back\n  help/returns\.md .*\{'dense': 1\}",
        r"E-4021\n  E-4021 .*'sparse': 1",
        r"A: .*30 days.*\n   \[1\] .*help/returns\.md",
        r"A: .*firmware.*\n   \[1\] Error E-4021",
        r"added=0, updated=1(?s:.*)A: .*60 days",
    ),
    "2-why-this-ranking.ipynb": (
        4,
        r"TF-IDF: the stuffed page wins .*\nBM25: the stuffed page never wins",
        r"sparse  \[\]\n  dense   \['refunds'.*\n  hybrid  \['refunds'",
        r"sparse  \['antenna'.*\n  dense   \['(?!antenna).*\n  hybrid  \['antenna'",
        r"search's score(?:\n.* (0\.\d{4})  \1){6}",
    ),
    "3-evaluate-and-tune.ipynb": (
        2,
        r"nDCG@10.*\nsparse .*\ndense .*\nhybrid ",
        r"held-out queries",
        r"(Keep the current|Use the best) settings",
    ),
}


def check(name, notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    text = "\n".join(output.get("text") or output.data["text/plain"] for output in outputs)
    plots, *patterns = CLAIMS[name]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == plots
    for pattern in patterns:
        assert re.search(pattern, text), f"{pattern} is not in:\n{text}"
    return outputs, text


@pytest.fixture
def tiny_collection(tmp_path, monkeypatch):
    things = ["router", "kettle", "bicycle", "piano", "ladder", "camera", "tent", "printer"]
    tasks = {"clean": "wash", "repair": "mend", "buy": "purchase", "store": "put away"}
    topics = [(thing, task) for thing in things for task in tasks]
    files = {
        "corpus.jsonl": [f"How to {task} a {thing}." for thing, task in topics],
        "queries.jsonl": [f"{tasks[task]} my {thing}" for thing, task in topics],
    }
    for name, texts in files.items():
        records = (json.dumps({"_id": id, "text": text}) for id, text in enumerate(texts))
        (tmp_path / name).write_text("\n".join(records))
    (tmp_path / "qrels").mkdir()
    (tmp_path / "qrels/test.tsv").write_text("".join(f"{n}\t{n}\t1\n" for n in range(len(topics))))
    monkeypatch.setenv("BEIR_FOLDER", str(tmp_path))
    monkeypatch.delenv("INDEX_FOLDER", raising=False)


@pytest.mark.parametrize("name", sorted(path.name for path in FOLDER.glob("*.ipynb")))
def test_it_runs_and_shows_what_its_prose_says(name, tiny_collection):
    notebook = nbformat.read(FOLDER / name, as_version=4)
    execute(notebook)
    check(name, notebook)


@pytest.mark.parametrize("name", CLAIMS)
def test_it_is_readable_without_running(name):
    notebook = nbformat.read(FOLDER / name, as_version=4)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    outputs, text = check(name, notebook)
    assert all(output.get("name") != "stderr" for output in outputs)
    assert not re.search(r"(?<!\w)/(tmp|home|root|Users|var)/|it/s", text)
    assert (FOLDER / name).stat().st_size < 300_000
