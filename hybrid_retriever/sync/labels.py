"""What a sync says of its files: the metadata and the address that their sources give them."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import quote

from hybrid_retriever import limits
from hybrid_retriever.errors import InputError
from hybrid_retriever.metadata.encoding import decode_metadata, encode_metadata
from hybrid_retriever.metadata.keys import ORIGIN_KEYS, root_key
from hybrid_retriever.origin import WEB_ADDRESS
from hybrid_retriever.readers.files import File

MetadataFunction: TypeAlias = Callable[[Path], Mapping[str, Any]]
Metadata: TypeAlias = Mapping[str, Any] | MetadataFunction

NO_METADATA = "{}"
BY_FUNCTION = "function"  # all that an index can remember of one


class SourceLabels(NamedTuple):
    """As a source remembers them."""

    metadata: str = NO_METADATA  # encoded, or BY_FUNCTION
    base_url: str = ""

    def updated(self, given: dict[str, str]) -> "SourceLabels":
        """A mapping adds to the last one: a key that it leaves out may be an access list."""
        new = self._replace(**given)
        if BY_FUNCTION in (self.metadata, new.metadata) or new.metadata == NO_METADATA:
            return new
        both = overlaid(decode_metadata(self.metadata)[0], decode_metadata(new.metadata)[0])
        return new._replace(metadata=encode_metadata(both))


def checked_labels(metadata: Metadata | None, base_url: str | None) -> dict[str, str]:
    """The fields of `SourceLabels` that were given."""
    given = {}
    if metadata is not None:
        given["metadata"] = BY_FUNCTION if callable(metadata) else _encoded(metadata)
    if base_url is not None:
        given["base_url"] = limits.text("base_url", base_url, limits.TITLE_CHARACTERS)
        if base_url and (not WEB_ADDRESS.match(base_url) or "#" in base_url):
            raise InputError(
                f"base_url must begin with https:// or http:// and have no #, not {base_url!r:.80}"
            )
    return given


class Labeller:
    """Labels the files of one source. `layers` are those around it, then its own, by root."""

    def __init__(
        self,
        layers: Sequence[tuple[Path, SourceLabels]],
        functions: Mapping[Path, MetadataFunction],
    ) -> None:
        self._layers = [(root, labels) for root, labels in layers if labels != SourceLabels()]
        by_function = [root for root, labels in layers if labels.metadata == BY_FUNCTION]
        # A sync is given one function, so the innermost stands for those around it.
        self._functions = {root: functions.get(root) for root in by_function[-1:]}
        self.problem = ""
        for root, function in self._functions.items():
            if function is None:
                self.problem = (
                    f"a function gave the metadata of {root}, so nothing was changed; "
                    "sync that from Python, with metadata= again"
                )

    def label(self, file: File) -> None:
        """Raises `InputError` if the function has no answer for it."""
        for root, (metadata, base_url) in self._layers:
            if function := self._functions.get(root):
                metadata = _answer(function, file.path)
            if metadata != BY_FUNCTION:
                file.labels = overlaid(file.labels, decode_metadata(metadata)[0])
            if base_url:
                file.url = _url(base_url, file.path, root)

    def those_it_can_label(self, files: Iterable[File]) -> Iterator[File]:
        for file in () if self.problem else files:
            with suppress(InputError):
                self.label(file)
                yield file


def overlaid(metadata: Mapping[str, Any], labels: Mapping[str, Any]) -> dict[str, Any]:
    """`labels` take the place of the keys that a filter could take for theirs."""
    taken = set(map(root_key, labels))
    kept = {key: metadata[key] for key in metadata if key in labels or root_key(key) not in taken}
    return kept | dict(labels)


def _encoded(metadata: Any) -> str:
    encoded = encode_metadata(metadata)
    for key in metadata:
        if root_key(key) in ORIGIN_KEYS:
            raise InputError(f"metadata cannot have the key {key!r}, which each file has already")
    return encoded


def _answer(function: MetadataFunction, path: Path) -> str:
    try:
        return _encoded(function(path))
    except Exception as error:  # the user's code, which may raise anything
        cause = error if isinstance(error, InputError) else repr(error)
        raise InputError(f"the function gave no metadata for it: {cause!s:.300}") from error


def _url(base_url: str, path: Path, root: Path) -> str:
    within = path.name if path == root else path.relative_to(root).as_posix()
    slash = "" if base_url.endswith(("/", "=")) else "/"
    return base_url + slash + quote(os.fsencode(within))
