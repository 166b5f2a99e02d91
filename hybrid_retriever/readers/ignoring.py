"""Patterns as git reads them, from .gitignore files and from the option `exclude`."""

import codecs
import functools
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from hybrid_retriever.origin import normal_path

IGNORE_CASE = re.compile(
    r"\s*ignorecase\s*(=\s*(true|yes|on|1))?\s*$", re.IGNORECASE
)  # in git's config
TRAILING_SPACES = re.compile(r"(?<!\\) +$")


class Pattern(NamedTuple):
    regex: re.Pattern[str]
    is_negated: bool
    needs_folder: bool


class Rules:
    """The patterns of `exclude` or of one of git's files, which apply under `folder`."""

    def __init__(self, folder: Path, lines: Iterable[str], is_git: bool = False) -> None:
        self._start = len(os.path.join(folder, ""))
        self._lines = tuple(lines if is_git else (_within(folder, line) for line in lines))

    def ignores(self, entry: os.DirEntry[str], ignores_case: bool) -> bool | None:
        """What the last pattern that matches says, if one does."""
        any_pattern, patterns = _compiled(self._lines, ignores_case)
        path = normal_path(entry.path[self._start :].replace(os.sep, "/"))
        # Most files match no pattern, which one search of all together tells sooner.
        for pattern in patterns if any_pattern.match(path) else ():
            if pattern.regex.match(path) and (entry.is_dir() or not pattern.needs_folder):
                return not pattern.is_negated
        return None


class GitIgnores(NamedTuple):
    """The rules that hold in one folder."""

    rules: tuple[Rules, ...]  # innermost first
    in_repository: bool
    ignores_case: bool = False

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
        rules, ignores_case = self.rules, self.ignores_case
        if os.path.exists(folder / ".git"):
            outer = () if self.in_repository else rules  # a submodule has only its own
            git = _git_folder(folder)
            rules = (*_rules_of(git / "info/exclude", folder), *outer)
            ignores_case = any(map(IGNORE_CASE.match, _lines(git / "config")))
        rules = (*_rules_of(folder / ".gitignore", folder), *rules)
        return GitIgnores(rules, self.in_repository, ignores_case)

    def ignores(self, entry: os.DirEntry[str], ignores_case: bool) -> bool:
        for rules in self.rules:
            if (verdict := rules.ignores(entry, ignores_case or self.ignores_case)) is not None:
                return verdict
        return False


def _within(folder: Path, pattern: str) -> str:
    """A path as a shell completes it, such as ./hr or docs/hr for `docs`, would match nothing."""
    sign, path = "!" * pattern.startswith("!"), normal_path(pattern.removeprefix("!"))
    bare = path.removeprefix("./")
    for first, name in enumerate(folder.parts):
        lead = normal_path(Path(*folder.parts[first:]).as_posix()) + "/"
        is_ambiguous = first and os.path.lexists(folder / name)
        if bare.startswith(lead) and bare != lead and not is_ambiguous:
            return f"{sign}/{bare.removeprefix(lead)}"
    return pattern if bare == path else f"{sign}/{bare}"


def _git_folder(top: Path) -> Path:
    """In a submodule or a worktree, .git is a file that says where the folder is."""
    folder = top / ".git"
    if lines := _lines(folder):
        folder = top / lines[0].removeprefix("gitdir: ")
    if lines := _lines(folder / "commondir"):
        folder /= lines[0]
    return folder


def _rules_of(file: Path, folder: Path) -> list[Rules]:
    return [Rules(folder, lines, is_git=True)] if (lines := _lines(file)) else []


def _lines(file: Path) -> list[str]:
    """To git they are bytes, as the names of files are, so no encoding is wrong."""
    if not os.path.isfile(file):
        return []
    return list(map(os.fsdecode, file.read_bytes().removeprefix(codecs.BOM_UTF8).splitlines()))


@functools.lru_cache(256)
def _compiled(lines: tuple[str, ...], ignores_case: bool) -> tuple[re.Pattern[str], list[Pattern]]:
    """All patterns as one, and each alone, the last first."""
    from wcmatch import glob

    flags = glob.GLOBSTAR | glob.DOTGLOB | glob.FORCEUNIX | (glob.IGNORECASE if ignores_case else 0)
    patterns = []
    for line in (normal_path(TRAILING_SPACES.sub("", line)) for line in reversed(lines)):
        body = line.removeprefix("!").removesuffix("/")
        if body.strip("/") and not line.startswith("#"):
            whole = body.removeprefix("/") if "/" in body else f"**/{body}"
            [regex], _ = glob.translate(whole, flags=flags)
            patterns.append(Pattern(re.compile(regex), line.startswith("!"), line.endswith("/")))
    return re.compile("|".join(each.regex.pattern for each in patterns) or "(?!)"), patterns
