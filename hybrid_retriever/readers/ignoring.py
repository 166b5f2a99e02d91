"""Patterns as git reads them, from .gitignore files and from the option `exclude`."""

import codecs
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

TRAILING_SPACES = re.compile(r"(?<!\\) +$")


class Pattern(NamedTuple):
    regex: re.Pattern[str]
    is_negated: bool
    is_anchored: bool  # it is matched against the path, and not only the name
    needs_folder: bool


class Rules:
    """The patterns of one file, which apply under `folder`."""

    def __init__(self, folder: str | Path, lines: Iterable[str]) -> None:
        self._start = len(os.path.join(folder, ""))
        self._patterns = [pattern for line in lines if (pattern := _compile(line))]
        # Most files match no pattern, which one search of all together tells sooner.
        self._any_path = _either(each for each in self._patterns if each.is_anchored)
        self._any_name = _either(each for each in self._patterns if not each.is_anchored)

    def ignores(self, entry: os.DirEntry[str]) -> bool | None:
        """What the last pattern that matches says, if one does."""
        path = entry.path[self._start :].replace(os.sep, "/")
        if not (self._any_name.match(entry.name) or self._any_path.match(path)):
            return None
        is_folder = entry.is_dir(follow_symlinks=False)
        for pattern in reversed(self._patterns):
            subject = path if pattern.is_anchored else entry.name
            if pattern.regex.match(subject) and (is_folder or not pattern.needs_folder):
                return not pattern.is_negated
        return None


class GitIgnores(NamedTuple):
    """The rules that hold in one folder."""

    rules: tuple[Rules, ...]  # innermost first
    in_repository: bool

    @classmethod
    def above(cls, root: Path) -> "GitIgnores":
        """Those of the folders around `root`, up to the top of its repository."""
        folders = [root, *root.parents]
        top = next((folder for folder in folders if os.path.exists(folder / ".git")), None)
        if top:
            folders = folders[: folders.index(top) + 1]
        ignores = cls((), in_repository=top is not None)
        for folder in reversed(folders[1:]):
            ignores = ignores.inside(folder)
        return ignores

    def inside(self, folder: Path) -> "GitIgnores":
        rules = self.rules
        if os.path.exists(folder / ".git"):
            outer = () if self.in_repository else rules  # a submodule has only its own
            rules = (*_rules_of(_git_folder(folder) / "info/exclude", folder), *outer)
        return self._replace(rules=(*_rules_of(folder / ".gitignore", folder), *rules))

    def ignores(self, entry: os.DirEntry[str]) -> bool:
        for rules in self.rules:
            if (verdict := rules.ignores(entry)) is not None:
                return verdict
        return False


def _git_folder(top: Path) -> Path:
    """In a submodule or a worktree, .git is a file that says where the folder is."""
    folder = top / ".git"
    if lines := _lines(folder):
        folder = top / lines[0].removeprefix("gitdir: ")
    if lines := _lines(folder / "commondir"):
        folder /= lines[0]
    return folder


def _rules_of(file: Path, folder: Path) -> list[Rules]:
    return [Rules(folder, lines)] if (lines := _lines(file)) else []


def _lines(file: Path) -> list[str]:
    """To git they are bytes, as the names of files are, so no encoding is wrong."""
    if not os.path.isfile(file):
        return []
    return list(map(os.fsdecode, file.read_bytes().removeprefix(codecs.BOM_UTF8).splitlines()))


def _compile(line: str) -> Pattern | None:
    from wcmatch import glob

    line = TRAILING_SPACES.sub("", line)
    body = line.removeprefix("!").removesuffix("/")
    if line.startswith("#") or not body.strip("/"):
        return None
    flags = glob.GLOBSTAR | glob.DOTGLOB | glob.FORCEUNIX
    [regex], _ = glob.translate(body.removeprefix("/"), flags=flags)
    return Pattern(re.compile(regex), line.startswith("!"), "/" in body, line.endswith("/"))


def _either(patterns: Iterable[Pattern]) -> re.Pattern[str]:
    return re.compile("|".join(pattern.regex.pattern for pattern in patterns) or "(?!)")
