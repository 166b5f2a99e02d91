"""Finds the files of a source. Only known kinds are taken, and none that is named as a secret."""

import logging
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from hybrid_retriever.errors import InputError
from hybrid_retriever.readers.files import File, ReadOptions
from hybrid_retriever.readers.formats import READERS, ending

log = logging.getLogger(__name__)

NEVER = [".*", "node_modules/", "__pycache__/", "package-lock.json", "*.min.js", "*.min.css", "~$*"]
INDEX_MARK = "catalogue.sqlite"
FOLDER_MARKS = (INDEX_MARK, "pyvenv.cfg")  # the second is of a virtual environment
SECRET_NAME = re.compile(  # of settings; prose and code with such names are about secrets
    r"(.*[-_.])?(secrets?|credentials?|service[-_]?account(key)?)([-_.].*)?"
    r"\.(json|ya?ml|toml|xml|csv)|(secrets?|credentials|passwords?|token)\.(txt|csv|json|ya?ml)",
    re.IGNORECASE,
)


@dataclass
class Listing:
    files: list[File] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # secrets, and kinds that have no reader
    unreadable: dict[str, str] = field(default_factory=dict)  # folders, and why


def locate(source: str | os.PathLike[str], *, must_exist: bool = True) -> Path:
    """One path for all spellings of a source. A link to a file keeps its name, and so its kind."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise InputError(f"a source must be the path of a file or folder, not {source!r:.80}")
    path = Path(source).expanduser()
    if os.path.isdir(path):
        return path.resolve()
    if must_exist and not os.path.isfile(path):
        raise InputError(f"there is no file or folder at {path}")
    return path.parent.resolve() / path.name


def readable_name(name: str) -> str:
    """A file's name may hold bytes that are not text."""
    return os.fsencode(name.replace(os.sep, "/")).decode(errors="backslashreplace")


def list_files(root: Path, name: str, options: ReadOptions, others: Iterable[Path] = ()) -> Listing:
    """The files under `root`, which is known as `name`, but not those under `others`."""
    name = readable_name(name)
    if not root.is_dir():
        return Listing([File(root, name, options, _examine(root, os.stat), is_source=True)])
    # Paths are compared as strings, which is several times quicker.
    listing, top, elsewhere = Listing(), str(root), set(map(str, others))
    prefix = len(top.rstrip(os.sep))
    pruned = "\0"  # the last folder left out; the walk names its contents right after it
    for path, failure in _walk(root, options):
        if (whole := str(path)).startswith(pruned):
            continue
        own_name, status = name + whole[prefix:].replace(os.sep, "/"), _examine(whole, os.lstat)
        # What cannot even be examined is listed, so that it fails instead of being gone.
        kind = status.st_mode if status else stat.S_IFREG
        if whole != top and (whole in elsewhere or (stat.S_ISDIR(kind) and _is_marked(path))):
            pruned = whole + os.sep
        elif failure:
            listing.unreadable[own_name] = failure
        elif not stat.S_ISREG(kind):  # what a link leads to has its own name, or is not to be read
            continue
        elif SECRET_NAME.fullmatch(path.name):
            log.warning("Left out %s, which may hold secrets; to read it, name it", own_name)
            listing.skipped.append(own_name)
        elif ending(path) in READERS:
            listing.files.append(File(path, own_name, options, status))
        else:
            listing.skipped.append(own_name)
    listing.files.sort(key=lambda file: file.name)
    return listing


def _walk(root: Path, options: ReadOptions) -> Iterator[tuple[Path, str]]:
    """Depth first. A folder that cannot be listed comes a second time, with the cause."""
    import rignore

    walker = rignore.walk(
        root,
        read_ignore_files=False,
        read_git_ignore=options.get("gitignore", True),
        read_git_exclude=options.get("gitignore", True),
        read_global_git_ignore=False,
        # Within a repository, the files above it do not count.
        require_git=any(os.path.exists(folder / ".git") for folder in (root, *root.parents)),
        overrides=[f"!{pattern}" for pattern in (*NEVER, *options.get("exclude", ()))],
    )
    path = root
    while True:
        try:
            for path in walker:
                yield path, ""
            return
        except ValueError:
            log.warning("Left out a file after %s: its path is not UTF-8; rename it", path)
        except OSError as error:
            if "error parsing glob" not in str(error):  # git passes over a bad pattern too
                folder = path if str(error).startswith(f"{path}:") else root
                yield folder, str(error).rpartition(": ")[2]


def _examine(path: str | Path, how: Callable[..., os.stat_result]) -> os.stat_result | None:
    try:
        return how(path)
    except OSError:
        return None


def _is_marked(folder: Path) -> bool:
    return any(os.path.exists(folder / mark) for mark in FOLDER_MARKS)
