"""Where compiled models and kernels are kept between processes."""

import atexit
import functools
import os
import shutil
import tempfile
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    chosen = os.environ.get("HYBRID_RETRIEVER_CACHE")
    return Path(chosen or platformdirs.user_cache_dir("hybrid-retriever"))


@functools.cache
def writable(folder: Path) -> Path:
    """`folder` or, under a read-only home, a private one that lasts as long as the process."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        folder, owner = Path(tempfile.mkdtemp(prefix="hybrid-retriever-")), os.getpid()

        @atexit.register
        def remove() -> None:
            if os.getpid() == owner:
                shutil.rmtree(folder, ignore_errors=True)

    return folder
