"""The fields that open a text file, in YAML or TOML."""

import re
import tomllib
from typing import Any

import yaml

from hybrid_retriever.errors import InputError
from hybrid_retriever.metadata.encoding import encode_metadata
from hybrid_retriever.readers.cells import read_value

MOST_CHARACTERS = 100_000
NULLS = ("", "~", "null", "Null", "NULL")

OPENING = re.compile(r"\s*(---|\+\+\+)[ \t]*$", re.MULTILINE)
CLOSING = {
    "---": re.compile(r"^(---|\.\.\.)[ \t]*$", re.MULTILINE),
    "+++": re.compile(r"^\+\+\+[ \t]*$", re.MULTILINE),
}
# What shows that the opening line is no rule. After an empty line, "Note: ..." is prose.
FIELD = re.compile(
    r"""(?: (?:\n.+)*? \n[ \t-]*+["']?\w  |  (?:\s|\#.*)*+ [a-z] )
        [\w.-]*+ ["']? [ \t]*+ (?::(?!//)|=)
      | \n?[a-z_-]*+\Z  # a file that was cut off in its first key
    """,
    re.VERBOSE,
)


def front_matter(text: str) -> tuple[dict[str, Any], int]:
    """The fields, and where they end. They may restrict the file, so a fault in them is raised."""
    if not (opening := OPENING.match(text)):
        return {}, 0
    fence, start = opening[1], opening.end()
    closing = CLOSING[fence].search(text, start, start + MOST_CHARACTERS)
    end = closing.start() if closing else start + MOST_CHARACTERS
    try:
        if not closing:
            raise InputError(f"no line {fence} ends it within {MOST_CHARACTERS:,} characters")
        # With the lines above it, so that a fault is named by its line in the file.
        block = "\n" * text.count("\n", 0, start) + text[start:end]
        fields = YamlFields().read(block) if fence == "---" else tomllib.loads(block)
        encode_metadata(fields)
    except (InputError, ValueError, RecursionError, yaml.YAMLError) as error:
        if FIELD.match(text[start : closing.end() if closing else end]):
            raise InputError(f"its front matter cannot be read: {_cause(error)}") from None
        return {}, 0
    return fields, closing.end()


class YamlFields:
    """Values are typed as a table's cells are. To YAML's own rules, `no` is false and `010` 8."""

    def __init__(self) -> None:
        self._room = 2 * MOST_CHARACTERS  # a few lines of aliases can stand for billions

    def read(self, block: str) -> dict[str, Any]:
        root = yaml.compose(block, yaml.BaseLoader)  # which constructs no objects
        if root is None:
            return {}
        if not isinstance(root, yaml.MappingNode):
            raise InputError("it is not made of keys and values, as in `key: value`")
        for key, value in root.value:
            if key.value == "title":
                value.style = "'"  # text, even if it is 1984
        return self._mapping(root)

    def _mapping(self, node: yaml.MappingNode) -> dict[str, Any]:
        fields = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode) or key.value == "<<":
                raise InputError(f"line {line}: a key must be a name, not a template or a merge")
            if key.value in fields:
                raise InputError(f"line {line}: {key.value!r:.80} is given twice")
            self._room -= len(key.value)
            fields[key.value] = self._value(value)
        return fields

    def _value(self, node: yaml.Node) -> Any:
        self._room -= 1 + len(node.value)
        if self._room < 0:
            raise InputError("its YAML aliases expand to too much text")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node)
        if isinstance(node, yaml.SequenceNode):
            return list(map(self._value, node.value))
        if node.style:  # in quotes, or a block
            return node.value
        return None if node.value in NULLS else read_value(node.value)


def _cause(error: Exception) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        return f"line {error.problem_mark.line + 1}: {error.problem}"
    return "it is nested too deep" if isinstance(error, RecursionError) else f"{error!s:.200}"
