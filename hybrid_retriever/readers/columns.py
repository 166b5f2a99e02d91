"""Which columns of a record are its id, title and text. The others are its metadata."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from hybrid_retriever import limits
from hybrid_retriever.documents import Document
from hybrid_retriever.errors import InputError
from hybrid_retriever.metadata.keys import OWN, folded, root_key
from hybrid_retriever.readers.files import File, ReadOptions

# The usual names. One in the first group settles it, whatever else is there.
ID_NAMES = (["_id"], ["id"], ["doc_id", "docid"])
TITLE_NAMES = (["title"],)
TEXT_NAMES = (
    ["text"],
    ["body", "content", "contents", "page_content"],
    ["abstract", "description"],
)
# With no title column, one of these is the title, and stays in the metadata.
SUBJECT_NAMES = ("subject", "summary", "headline", "question", "name")
# A text that starts with a tag of HTML and ends with a tag, unlike one that only mentions tags.
HTML = re.compile(
    r"\s*<(?:!doctype|!--|html|body|div|p|h[1-6]|[uo]l|table|section|article|figure|blockquote|pre"
    r"|span|font|strong|em|[abi])\b(?s:.*)(?:</\w+|--|<(?:br|hr|img)\b[^<>]*)>\s*",
    re.IGNORECASE,
)


class Columns(NamedTuple):
    id: str | None
    title: str | None
    prose: Sequence[str]
    labelled: Sequence[str] = ()  # metadata that is in the text too, as `name: value`
    subject: str | None = None
    searched: Sequence[str] = ()  # metadata, whose words find the record too

    @classmethod
    def choose(cls, names: Collection[str], options: ReadOptions) -> "Columns":
        named = [_named(wanted, names) for wanted in options.get("text_columns", ())]
        usual = None if named else _usual("text", names, TEXT_NAMES)
        if not (named or usual):
            return cls.without_prose(names, options)
        id = _for_role("id", ID_NAMES, names, options)
        title = _for_role("title", TITLE_NAMES, names, options)
        if not usual:
            return cls(id, title, named)
        subjects = [name for each in SUBJECT_NAMES for name in names if folded(name) == each]
        subject = subjects[0] if subjects and not (title or "title_column" in options) else None
        others = [name for name in names if name not in (id, title, usual, subject, "metadata")]
        if folded(usual) == "description":  # one field among many, unlike a text or a body
            return cls(id, title, [usual], others, subject)
        return cls(id, title, [usual], (), subject, others)

    @classmethod
    def without_prose(cls, names: Collection[str], options: ReadOptions) -> "Columns":
        id = _for_role("id", (), names, options)  # in plain data, the next table has the same ids
        return cls(id, _for_role("title", TITLE_NAMES, names, options), (), list(names))

    @property
    def required(self) -> Sequence[str]:
        """A row with none of these is a total, units or a note."""
        return [*self.prose, *self.labelled, *filter(None, [self.subject])]

    def has(self, name: str) -> bool:
        """Whether the column has a role, and so is not metadata."""
        return name in (self.id, self.title) or name in self.prose

    def document(
        self,
        record: Mapping[str, Any],
        file: File,
        number: int,
        typed: Mapping[str, Any] | None = None,
    ) -> Document:
        """The text is of `record`, as written. In the metadata, `typed` values take its place."""
        metadata = {name: value for name, value in record.items() if not self.has(name)}
        metadata.update(typed or {})
        if isinstance(metadata.get("metadata"), dict):  # as in BEIR's files
            nested = metadata.pop("metadata")
            file.columns.update(map(folded, nested))
            taken = {
                root_key(key): each for key, each in metadata.items() if each not in (None, "")
            }
            for key, value in nested.items():
                name = key
                while taken.get(root_key(name), value) != value or (name != key and name in nested):
                    name = file.renamed[f"metadata.{key}"] = OWN + name
                metadata[name] = value
        file.columns.update(map(folded, record))
        id = _cell(record, self.id) or f"{file.name}#{number}"
        text, title = self._text(record), self._title(record)
        document = Document(text, id, title, metadata, markup=bool(self.prose))
        return file.describe(document, file.path.suffix[1:].lower(), self.searched)

    def _title(self, record: Mapping[str, Any]) -> str:
        if self.subject:
            return _plain(record[self.subject])[: limits.TITLE_CHARACTERS]
        if self.title and isinstance(record.get(self.title), dict):  # as {"rendered": ...}
            return _plain(record[self.title])
        return _cell(record, self.title)

    def _text(self, record: Mapping[str, Any]) -> str:
        prose = [_without_html(_cell(record, name)) for name in self.prose]
        labelled = self.labelled
        if not (labelled or any(prose)):  # a bot's message may have its words in a nested field
            labelled = [name for name in self.searched if isinstance(record[name], dict | list)]
        cells = {name: _plain(record.get(name)) for name in labelled}
        lines = "\n".join(f"{name}: {cell}" for name, cell in cells.items() if cell)
        return "\n\n".join(filter(None, [*prose, lines]))


def own_id(record: Mapping[str, Any], options: ReadOptions) -> str | None:
    """The id of a record that is bad in another way."""
    try:
        return _cell(record, _for_role("id", ID_NAMES, record, options)) or None
    except InputError:
        return None


def text_names(options: ReadOptions) -> set[str]:
    """The names, folded, that a text column may have."""
    usual = [name for group in TEXT_NAMES for name in group]
    return set(map(folded, options.get("text_columns") or usual))


def _for_role(
    role: str, usual: Sequence[list[str]], names: Collection[str], options: ReadOptions
) -> str | None:
    if f"{role}_column" not in options:
        return _usual(role, names, usual)
    wanted = options.get(f"{role}_column")
    return _named(str(wanted), names) if wanted else None


def _named(wanted: str, names: Collection[str]) -> str:
    matches = [wanted] if wanted in names else [n for n in names if folded(n) == folded(wanted)]
    if len(matches) != 1:
        raise InputError(f"there is no column {wanted!r}, only {_listed(names)}")
    return matches[0]


def _usual(role: str, names: Collection[str], groups: Sequence[list[str]]) -> str | None:
    for group in groups:
        if len(found := [name for name in names if folded(name) in group]) > 1:
            raise InputError(f"which of {_listed(found)} is the {role}? Say with --{role}-column")
        if found:
            return found[0]
    return None


def _cell(record: Mapping[str, Any], name: str | None) -> str:
    value = None if name is None else record.get(name)
    if isinstance(value, list) and None not in (parts := list(map(text_of_part, value))):
        is_one_line = {str, dict} <= set(map(type, value))  # plain words between formatted ones
        return ("" if is_one_line else "\n").join(map(str, parts))
    if isinstance(value, dict | list):
        raise InputError(f"{name!r} holds a nested {type(value).__name__}, not text")
    return "" if value is None else str(value)


def text_of_part(part: Any) -> str | None:
    """Of an item in a list that is a text: a string, or an object such as {"text": "bold"}."""
    text = part.get("text", "" if "type" in part else None) if isinstance(part, dict) else part
    return text if isinstance(text, str) else None


def _without_html(text: str) -> str:
    if "<" in text and HTML.fullmatch(text):
        with suppress(ImportError, InputError):  # then it stays as written
            from hybrid_retriever.readers.converters.html import from_html

            return from_html(text, anchors=False).text
    return text


def _plain(value: Any) -> str:
    """Any value as text, with none of JSON's escapes between its words."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_plain(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return ", ".join(map(_plain, value))
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else _without_html(str(value))


def _listed(names: Collection[str]) -> str:
    return f"{', '.join(map(repr, names)):.300}"
