"""Counts a DOCX's numbered paragraphs as Word does. The file holds only the rules."""

import re
from collections import defaultdict

from hybrid_retriever.readers.converters.markdown import numeral
from hybrid_retriever.readers.converters.packages import Element, attribute

NUMERALS = {"lowerLetter": "a", "upperLetter": "A", "lowerRoman": "i", "upperRoman": "I"}


class Numbering:
    """Lists that share a definition share its count. One may restart a level, once."""

    def __init__(self, tree: Element) -> None:
        self._lists = {attribute(each, "numId"): each for each in tree.iterfind("{*}num")}
        definitions = tree.findall("{*}abstractNum")
        by_style = {_value(each, "styleLink"): each for each in definitions}
        self._definitions = {
            attribute(each, "abstractNumId"): by_style.get(_value(each, "numStyleLink", "?"), each)
            for each in definitions
        }
        self._rules: dict[str, dict[int, Element]] = {}
        self._counts: dict[Element, dict[int, int]] = defaultdict(dict)
        self._begun: set[tuple[str, int]] = set()

    def next_label(self, list_id: str, level: int) -> str | None:
        """None for a bullet, or a list that is not defined."""
        own = self._lists.get(list_id)
        definition = self._definitions.get(_value(own, "abstractNumId"))
        if own is None or definition is None:
            return None
        if list_id not in self._rules:
            levels = [*definition.iter("{*}lvl"), *own.iter("{*}lvl")]
            self._rules[list_id] = {int(attribute(rule, "ilvl")): rule for rule in levels}
        rules, counts = self._rules[list_id], self._counts[definition]
        if level not in rules:
            return None
        self._count(list_id, level, counts)
        if _value(rules[level], "numFmt") == "bullet":
            return None
        is_legal = rules[level].find("{*}isLgl") is not None

        def number(placeholder: re.Match[str]) -> str:
            shown = int(placeholder[1]) - 1
            format = "decimal" if is_legal else _value(rules.get(shown), "numFmt")
            return _written(counts.get(shown, 1), format)

        return re.sub(r"%(\d)", number, _value(rules[level], "lvlText"))

    def _count(self, list_id: str, level: int, counts: dict[int, int]) -> None:
        rules = self._rules[list_id]
        if level in counts:
            counts[level] += 1
        for each in rules:
            if each <= level:  # a level that is skipped is counted too
                counts.setdefault(each, int(_value(rules[each], "start", "0")))
            elif level < int(_value(rules[each], "lvlRestart", "9")):
                counts.pop(each, None)
        for override in self._lists[list_id].iterfind("{*}lvlOverride"):
            start, at = _value(override, "startOverride"), int(attribute(override, "ilvl"))
            if start and at <= level and (list_id, at) not in self._begun:
                self._begun.add((list_id, at))
                counts[at] = int(start)


def _value(element: Element | None, name: str, default: str = "") -> str:
    return attribute(None if element is None else element.find(f"{{*}}{name}"), "val", default)


def _written(number: int, format: str) -> str:
    if format in ("none", "bullet"):
        return ""
    if format == "decimalZero":
        return f"{number:02}"
    if format.endswith("Letter") and 26 < number < 800:  # z, aa, bb
        return numeral((number - 1) % 26 + 1, NUMERALS[format]) * ((number - 1) // 26 + 1)
    return numeral(number, NUMERALS.get(format, "1"))
