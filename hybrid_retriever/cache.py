"""Where compiled models and kernels are kept between processes."""

import os
import tempfile
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    chosen = os.environ.get("HYBRID_RETRIEVER_CACHE")
    return Path(chosen or platformdirs.user_cache_dir("hybrid-retriever"))


def is_usable(folder: Path) -> bool:
    """Whether `folder` exists or can be made, and can be written to."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True
