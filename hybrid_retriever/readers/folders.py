"""Finds the files of a source. Only known kinds are taken, so keys and the like stay out."""

import os
from collections.abc import Container
from dataclasses import dataclass, field
from pathlib import Path

from hybrid_retriever.errors import InputError
from hybrid_retriever.readers.files import File, ReadOptions
from hybrid_retriever.readers.formats import READERS, ending

GENERATED = ["node_modules/", "__pycache__/", "package-lock.json", "*.min.js", "*.min.css", "~$*"]
FOLDER_MARKS = ("catalogue.sqlite", "pyvenv.cfg")  # of an index, and of a virtual environment


@dataclass
class Listing:
    files: list[File] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # of kinds that have no reader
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


def list_files(
    root: Path, name: str, options: ReadOptions, others: Container[Path] = ()
) -> Listing:
    """The files under `root`, which is known as `name`, but not those under `others`."""
    name = readable_name(name)
    if not root.is_dir():
        return Listing([File(root, name, options, is_source=True)])
    import rignore

    def is_left_out(path: Path) -> bool:
        # What a link leads to is either listed under its own name, or not to be read.
        return path != root and (
            path.name.startswith(".") or path in others or os.path.islink(path) or _is_marked(path)
        )

    walker = rignore.walk(
        root,
        read_ignore_files=False,
        read_git_ignore=options.get("gitignore", True),
        read_git_exclude=options.get("gitignore", True),
        read_global_git_ignore=False,
        # Within a repository, the files above it do not count.
        require_git=any(os.path.exists(folder / ".git") for folder in (root, *root.parents)),
        overrides=[f"!{pattern}" for pattern in (*GENERATED, *options.get("exclude", ()))],
        should_exclude_entry=is_left_out,
    )
    listing, path, prefix = Listing(), root, len(str(root).rstrip(os.sep))
    while True:
        try:
            if (found := next(walker, None)) is None:
                break
        except OSError as error:  # a folder that cannot be listed fails right after it is named
            if "error parsing glob" not in str(error):  # git passes over a bad pattern too
                folder = path if str(error).startswith(f"{path}:") else root
                cause = str(error).rpartition(": ")[2]
                listing.unreadable[name + readable_name(str(folder)[prefix:])] = cause
            continue
        path = found
        file = File(path, name + readable_name(str(path)[prefix:]), options)
        # A file that cannot even be examined is listed, so that it fails instead of being gone.
        if os.path.isfile(path) or not os.path.exists(path):
            if ending(path) in READERS:
                listing.files.append(file)
            else:
                listing.skipped.append(file.name)
    listing.files.sort(key=lambda file: file.name)
    return listing


def _is_marked(path: Path) -> bool:
    return os.path.isdir(path) and any(os.path.exists(path / mark) for mark in FOLDER_MARKS)
