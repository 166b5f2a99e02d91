"""The Markdown that every converter writes: headings, tables, lists and code, with no emphasis."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

TICKED, UNTICKED = "☒", "☐"
# What the Symbol and Wingdings fonts show for these private codes.
SYMBOLS = str.maketrans("\uf0b7\uf0a7\uf0a8\uf06f\uf0fe\uf0fd\uf078\uf0fc\uf0fb", "••☐☐☒☒☒✓✗")
# The last private codes carry superscripts and subscripts through a library, which passes them on.
RAISE, END_RAISE, LOWER, END_LOWER = "\U0010fffa\U0010fffb\U0010fffc\U0010fffd"
RAISED, LOWERED = RAISE + "{}" + END_RAISE, LOWER + "{}" + END_LOWER
SCRIPTS = {"superscript": RAISED, "subscript": LOWERED}  # by Office's names
SCRIPT = re.compile(f"([{RAISE}{LOWER}])([^{RAISE}-{END_LOWER}]*)[{END_RAISE}{END_LOWER}]")
SCRIPT_MARK = re.compile(f"[{RAISE}-{END_LOWER}]")
ORDINAL = re.compile(r"st|nd|rd|th|e|er|re|ère|ème")
ONE_TERM = re.compile(r"[-−+]?[\w.,]+\)?")
LOOKS_LIKE_MARKUP = re.compile(r"^( {0,3})(#{1,6}(?:\s|$)|```|~~~|[=-]+ *$)", re.MULTILINE)
PAGE_WORD = r"\b(?:page|p\.|seite|página|pagina|sida|strona|стр\.|страница)\s*"
PAGE_NUMBER = re.compile(
    rf"{PAGE_WORD}(\d+)(?:\s*(?:/|\w{{1,3}})\s*\d+)?"
    r"|^(?:[A-Z] ?-)?[-– ]*(\d{1,4})(?:\s*(?:/|of)\s*\d+)?[-– ]*$",
    re.IGNORECASE,
)
INLINE_DATA = re.compile(
    r"data:[\w.+/;=-]{0,100}base64,(?=[\w+/=%]{60})(?:[\w+/=%]++|(?<=[\w+/]{60})\r?\n(?=[\w+/=]+[\r\n)\"']))++"
)
CALLOUT = re.compile(
    r"\b(note|tip|hint|warning|caution|important|admonition|callout|alert)\b:?", re.IGNORECASE
)
ROMAN = {1000: "m", 900: "cm", 500: "d", 400: "cd", 100: "c", 90: "xc", 50: "l", 40: "xl"}
ROMAN |= {10: "x", 9: "ix", 5: "v", 4: "iv", 1: "i"}


class Converted(NamedTuple):
    text: str
    title: str = ""  # what the file itself gives as its title
    remarks: Sequence[str] = ()  # notes on the parts that were left out
    metadata: Mapping[str, Any] = {}


def paragraphs(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text.strip())


def one_line(text: str) -> str:
    return " ".join(text.split())


def escaped(text: str) -> str:
    """Plain text, in which no line can be taken for a heading or a fence."""
    return LOOKS_LIKE_MARKUP.sub(r"\1\\\2", text)


def heading(text: str, level: int) -> str:
    return f"{'#' * min(level, 6)} {one_line(text)}" if text.strip() else ""


def struck(text: str) -> str:
    return f"~~{text}~~" if text.strip() else text


def comment(text: str) -> str:
    return f"[Comment: {one_line(text)}]"


def fenced(code: str, language: str = "") -> str:
    longest = max(map(len, re.findall(r"`+", code)), default=0)
    fence = "`" * max(3, longest + 1)
    return f"{fence}{language}\n{code.rstrip()}\n{fence}" if code.strip() else ""


def without_pictures(text: str) -> str:
    """Empties `data:` addresses. Every line keeps its number."""
    return INLINE_DATA.sub(lambda data: "data:" + "\n" * data[0].count("\n"), text)


def numeral(number: int, style: str) -> str:
    """A list item's number in one of HTML's styles: 1, a, A, i or I."""
    if style.lower() not in ("a", "i") or not 0 < number < 4000:
        return str(number)
    if style.lower() == "a":
        rounds, letter = divmod(number - 1, 26)
        text = (numeral(rounds, "a") if rounds else "") + chr(ord("a") + letter)
    else:
        text = ""
        for value, letters in ROMAN.items():
            times, number = divmod(number, value)
            text += letters * times
    return text.upper() if style.isupper() else text


def with_scripts(text: str) -> str:
    """Spells out marked superscripts and subscripts, so that 10⁵ is never read as 105."""
    text = text.replace(END_RAISE + RAISE, "").replace(END_LOWER + LOWER, "")
    return SCRIPT_MARK.sub("", SCRIPT.sub(_spell_script, text))


def _spell_script(match: re.Match[str]) -> str:
    mark, written = match.groups()
    script = written.strip()
    follows_digit = match.string[match.start() - 1 : match.start()].isdigit()
    if mark == LOWER:
        return f"_{written}" if follows_digit and script[:1].isdigit() else written  # H2O
    is_plain = script.startswith(("[", "^")) or not any(map(str.isalnum, script))
    if is_plain or "\n" in script or (follows_digit and ORDINAL.fullmatch(script)):
        return written
    is_one_term = ONE_TERM.fullmatch(script) or script.startswith("(")
    spelled = f"^{script}" if is_one_term else f"^({script})"
    runs_on = written == script and match.string[match.end() : match.end() + 1].isalnum()
    return written.replace(script, spelled + " " * runs_on)
