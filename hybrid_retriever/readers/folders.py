"""Finds the files of a source. Only known kinds are taken, and none that is named as a secret."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from hybrid_retriever.errors import InputError
from hybrid_retriever.origin import normal_path
from hybrid_retriever.readers.files import File, ReadOptions
from hybrid_retriever.readers.formats import WALKED_ENDINGS, ending, has_converter
from hybrid_retriever.readers.ignoring import GitIgnores, Rules

# Hidden files, what a system leaves on a blank disk, and the bins and snapshots of file servers.
NO_CONTENT = re.compile(
    r"\.|(lost\+found|System Volume Information|Thumbs\.db|desktop\.ini|__MACOSX|@eaDir|RECYCLER"
    r"|[$#@~](recycle|snapshots?|recently-snapshot)(\.bin)?|Network Trash Folder)$",
    re.IGNORECASE,
)
NEVER = ["node_modules/", "__pycache__/", "package-lock.json", "*.min.js", "*.min.css", "~$*"]
JUNCTION = 0xA0000003  # Windows' IO_REPARSE_TAG_MOUNT_POINT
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
    skipped: list[str] = field(default_factory=list)  # all else; a folder stands for its files
    notes: dict[str, str] = field(
        default_factory=dict
    )  # on those that a user may expect to be read
    unreadable: dict[str, str] = field(default_factory=dict)  # folders, and why
    empty: dict[str, str] = field(default_factory=dict)  # what may hide files that were there; how


def as_named(source: str | os.PathLike[str], *, must_exist: bool = True) -> Path:
    """The absolute path of a source, through the links that the user named."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise InputError(f"a source must be the path of a file or folder, not {source!r:.80}")
    path = Path(source).expanduser()
    named = Path()
    for part in path.absolute().parts:
        named = Path(os.path.realpath(named)).parent if part == ".." else named / part
    named = spelled_as_on_disk(named)
    if must_exist and not (os.path.isdir(named) or os.path.isfile(named)):
        raise InputError(f"there is no file or folder at {path}")
    return named


def locate(path: Path) -> Path:
    """One path for all spellings of a source. A link to a file keeps its name, and so its kind."""
    path = spelled_as_on_disk(path)
    is_folder = os.path.isdir(path)
    return spelled_as_on_disk(path.resolve() if is_folder else path.parent.resolve() / path.name)


def spelled_as_on_disk(path: Path) -> Path:
    """A user may type another Unicode form, or another case where the file system ignores it."""
    spelled = Path(path.anchor)
    for part in path.parts[1:]:
        ignores_case = _exists_in_other_case(spelled, part)
        if ignores_case or not part.isascii():
            with suppress(OSError):
                if part not in (names := os.listdir(spelled)):
                    wanted = normal_path(part, ignores_case)
                    part = next((n for n in names if normal_path(n, ignores_case) == wanted), part)
        spelled /= part
    return spelled


def readable_name(name: str) -> str:
    """A file's name may hold bytes that are not text."""
    return os.fsencode(name.replace(os.sep, "/")).decode(errors="backslashreplace")


def list_files(root: Path, name: str, options: ReadOptions, others: Iterable[Path] = ()) -> Listing:
    """The files under `root`, which is known as `name`, but not those under `others`."""
    name = readable_name(name)
    if not root.is_dir():
        ignores_case = _ignores_case(root.parent, [root.name])
        return Listing([File(root, name, options, _status(root), True, ignores_case)])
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
                entries = sorted(scan, key=lambda entry: entry.name)
            git = git.inside(folder) if git else None
        except OSError as error:
            self.listing.unreadable[name] = _cause(error, folder)
            return True
        ignores_case = _ignores_case(folder, [entry.name for entry in entries])
        has_content = False
        for entry in entries:
            own_name, path = f"{name}/{readable_name(entry.name)}", folder / entry.name
            if entry.path in self._others:
                has_content = True
            elif NO_CONTENT.match(entry.name):
                self.listing.skipped.append(own_name)
            elif self._is_ignored(entry, git, ignores_case):
                self.listing.skipped.append(own_name)
                has_content = True
            elif entry.is_dir() and not _is_link(entry):
                has_content |= self.visit(path, own_name, git)
            else:
                self._add(entry, File(path, own_name, self._options, ignores_case=ignores_case))
                has_content = True
        if not has_content:
            self.listing.empty[name] = "it is empty now, as if its disk were not mounted"
        return has_content

    def _is_ignored(
        self, entry: os.DirEntry[str], git: GitIgnores | None, ignores_case: bool
    ) -> bool:
        return bool(
            self._never.ignores(entry, ignores_case)
            or self._excluded.ignores(entry, ignores_case)
            or (git and git.ignores(entry, ignores_case))
            or (entry.is_dir(follow_symlinks=False) and _is_marked(entry.path))
        )

    def _add(self, entry: os.DirEntry[str], file: File) -> None:
        if _is_link(entry):  # its target may be outside the source, or have other metadata
            self.listing.notes[file.name] = "it is a link, so it was left out; to read it, name it"
            self.listing.empty[file.name] = "it is a link now"
        elif SECRET_NAME.fullmatch(entry.name):
            self.listing.notes[file.name] = (
                "it may hold secrets, so it was left out; to read it, name it"
            )
        elif entry.is_file() and (ending(file.path) in WALKED_ENDINGS or has_converter(file)):
            file.status = _status(file.path)
            self.listing.files.append(file)
            return
        self.listing.skipped.append(file.name)


def _is_link(entry: os.DirEntry[str]) -> bool:
    """A junction is one too. The links by which Kubernetes mounts a volume's own files are not."""
    if entry.is_symlink():
        folder = os.path.realpath(os.path.dirname(entry.path))
        return not os.path.realpath(entry.path).startswith(os.path.join(folder, ".."))
    status = entry.stat(follow_symlinks=False) if entry.is_dir() else None
    return getattr(status, "st_reparse_tag", 0) == JUNCTION


def _ignores_case(folder: Path, names: list[str]) -> bool:
    """Whether the folder's file system does, as one of its `names` shows."""
    for name in (name for name in names if name.isascii() and name != name.swapcase()):
        return name.swapcase() not in names and _exists_in_other_case(folder, name)
    return _exists_in_other_case(folder.parent, folder.name)


def _exists_in_other_case(folder: Path, name: str) -> bool:
    try:
        same = os.path.samestat(os.lstat(folder / name), os.lstat(folder / name.swapcase()))
    except (OSError, ValueError):
        return False
    return same and name != name.swapcase()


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
