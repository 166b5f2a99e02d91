"""Runs notebooks, and stores their outputs in them.

DOCUMENTS=path/to/python-tutorial python notebooks/render.py notebooks/*.ipynb
"""

import os
import sys
import tempfile
from pathlib import Path

import nbformat
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient

QUIET = {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_VERBOSITY": "error",
    "PYTHONWARNINGS": "ignore:IProgress not found",
    "TRANSFORMERS_VERBOSITY": "error",
}


def execute(notebook: nbformat.NotebookNode) -> None:
    """Run every cell in a new kernel, which leaves no files behind. A failing cell raises."""
    with tempfile.TemporaryDirectory() as scratch:
        sockets = {"transport": "ipc", "ip": f"{scratch}/kernel"} if os.name == "posix" else {}
        client = NotebookClient(
            notebook,
            AsyncKernelManager(**sockets),
            startup_timeout=300,
            record_timing=False,
            coalesce_streams=True,
        )
        client.execute(env={**os.environ, **QUIET, "TMPDIR": scratch}, cleanup_kc=True)


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]):
        notebook = nbformat.read(path, as_version=4)
        execute(notebook)
        nbformat.write(notebook, path)
