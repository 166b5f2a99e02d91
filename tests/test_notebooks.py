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
        r"alone: +(?!help/warranty).*\nwith history: +help/warranty\.md\nnew subject: +help/setup",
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
        1,
        r"Model-labelled questions written to questions.csv: [1-9]",
        r"answer in top 5.*\nsparse .*\ndense .*\nhybrid ",
        r"Model-labelled queries: ",
        r"all-MiniLM-L6-v2 \(current\) .* ms\nfast .* ms",
        r"(Keep|Switch to) \S+: (?s:.*)The index now uses ",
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
def tiny_folder(tmp_path, monkeypatch):
    texts = {
        "kettle": "Descale the kettle with white vinegar once a month, and rinse it twice after.",
        "bicycle": "A bicycle chain lasts longer if it is wiped dry and oiled after a wet ride.",
        "piano": "A piano should be tuned twice a year, and kept away from radiators and windows.",
        "tent": "Dry the tent fully before packing it away, or mould will grow on its seams.",
    }
    for name, text in texts.items():
        (tmp_path / f"{name}.txt").write_text(text)
    monkeypatch.setenv("DOCUMENTS", str(tmp_path))
    monkeypatch.setenv("QUESTIONS", "2")
    monkeypatch.setenv("LLM", "HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.mark.parametrize("name", sorted(path.name for path in FOLDER.glob("*.ipynb")))
def test_it_runs_and_shows_what_its_prose_says(name, tiny_folder):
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
