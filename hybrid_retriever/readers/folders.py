"""Finds the files of a source. Only known kinds are taken, and none that is named as a secret."""

import logging
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from hybrid_retriever.errors import InputError
from hybrid_retriever.readers.files import File, ReadOptions
from hybrid_retriever.readers.formats import ENDINGS, ending
from hybrid_retriever.readers.ignoring import GitIgnores, Rules

log = logging.getLogger(__name__)

# Hidden files, and what a system leaves on a blank disk.
NO_CONTENT = re.compile(
    r"\.|(lost\+found|System Volume Information|\$RECYCLE\.BIN|Thumbs\.db|desktop\.ini)$"
)
NEVER = ["node_modules/", "__pycache__/", "package-lock.json", "*.min.js", "*.min.css", "~$*"]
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
    empty: dict[str, Path] = field(default_factory=dict)  # folders, as bare mount points are


def as_named(source: str | os.PathLike[str], *, must_exist: bool = True) -> Path:
    """The absolute path of a source, through the links that the user named."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise InputError(f"a source must be the path of a file or folder, not {source!r:.80}")
    path = Path(source).expanduser()
    if must_exist and not (os.path.isdir(path) or os.path.isfile(path)):
        raise InputError(f"there is no file or folder at {path}")
    named = Path()
    for part in path.absolute().parts:
        named = Path(os.path.realpath(named)).parent if part == ".." else named / part
    return named


def locate(path: Path) -> Path:
    """One path for all spellings of a source. A link to a file keeps its name, and so its kind."""
    if os.path.isdir(path):
        return path.resolve()
    return Path(os.path.realpath(path.parent), path.name)


def readable_name(name: str) -> str:
    """A file's name may hold bytes that are not text."""
    return os.fsencode(name.replace(os.sep, "/")).decode(errors="backslashreplace")


def list_files(root: Path, name: str, options: ReadOptions, others: Iterable[Path] = ()) -> Listing:
    """The files under `root`, which is known as `name`, but not those under `others`."""
    name = readable_name(name)
    if not root.is_dir():
        return Listing([File(root, name, options, _status(root), is_source=True)])
    walk = Walk(root, options, others)
    try:
        walk.visit(root, name, GitIgnores.above(root) if options.get("gitignore", True) else None)
    except OSError as error:
        walk.listing.unreadable[name] = _cause(error, root)
    walk.listing.files.sort(key=lambda file: file.name)
    return walk.listing


class Walk:
    def __init__(self, root: Path, options: ReadOptions, others: Iterable[Path]) -> None:
        self.listing = Listing()
        self._options = options
        self._others = set(map(str, others))
        self._never = Rules(root, NEVER)
        self._excluded = Rules(root, options.get("exclude", ()))

    def visit(self, folder: Path, name: str, git: GitIgnores | None) -> bool:
        """List a folder. Says whether there is anything in it, be that left out or not."""
        try:
            with os.scandir(folder) as scan:
                entries = [entry for entry in scan if not NO_CONTENT.match(entry.name)]
            git = git.inside(folder) if git else None
        except OSError as error:
            self.listing.unreadable[name] = _cause(error, folder)
            return True
        has_content = False
        for entry in sorted(entries, key=lambda entry: entry.name):
            own_name = f"{name}/{readable_name(entry.name)}"
            if self._is_left_out(entry, git):
                has_content = True
            elif entry.is_dir(follow_symlinks=False):
                has_content |= self.visit(folder / entry.name, own_name, git)
            else:
                has_content = True
                if entry.is_file(follow_symlinks=False):  # a link's target has its own name
                    self._add(folder / entry.name, own_name)
        if not has_content:
            self.listing.empty[name] = folder
        return has_content

    def _is_left_out(self, entry: os.DirEntry[str], git: GitIgnores | None) -> bool:
        return bool(
            entry.path in self._others
            or self._never.ignores(entry)
            or self._excluded.ignores(entry)
            or (git and git.ignores(entry))
            or (entry.is_dir(follow_symlinks=False) and _is_marked(entry.path))
        )

    def _add(self, path: Path, name: str) -> None:
        if SECRET_NAME.fullmatch(path.name):
            log.warning("Left out %s, which may hold secrets; to read it, name it", name)
            self.listing.skipped.append(name)
        elif ending(path) in ENDINGS:
            self.listing.files.append(File(path, name, self._options, _status(path)))
        else:
            self.listing.skipped.append(name)


def _status(path: Path) -> os.stat_result | None:
    """A file that has none is listed all the same, so that it fails instead of being gone."""
    try:
        return os.stat(path)
    except OSError:
        return None


def _cause(error: OSError, folder: Path) -> str:
    """With the file's name, if it is a .gitignore that cannot be read."""
    cause = error.strerror or str(error)
    return cause if error.filename in (None, str(folder)) else f"{error.filename}: {cause}"


def _is_marked(folder: str) -> bool:
    return any(os.path.exists(os.path.join(folder, mark)) for mark in FOLDER_MARKS)
