"""Formatting that changes what text says: hidden text, symbol fonts, superscripts, subscripts."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from lxml import etree

from hybrid_retriever.readers.converters import markdown
from hybrid_retriever.readers.converters.packages import Element

HIDDEN_NOTE = "its hidden text is left out"
# Adobe's Symbol font, at the codes 21 to 7E and A1 to FE. Python has no codec for it.
SYMBOL = (
    "!∀#∃%&∋()∗+,−./0123456789:;<=>?≅ΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ[∴]⊥_‾αβχδεφγηιϕκλμνοπθρστυϖωξψζ{|}∼"
    "ϒ′≤⁄∞ƒ♣♦♥♠↔←↑→↓°±″≥×∝∂•÷≠≡≈…⏐⎯↵ℵℑℜ℘⊗⊕∅∩∪⊃⊇⊄⊂⊆∈∉∠∇®©™∏√⋅¬∧∨⇔⇐⇑⇒⇓◊⟨®©™∑⎛⎜⎝⎡⎢⎣⎧⎨⎩⎪ ⟩∫⌠⎮⌡⎞⎟⎠⎤⎥⎦⎫⎬⎭"
)
FONTS: dict[str, dict[int, Any]] = {
    "symbol": dict(zip([*range(0x21, 0x7F), *range(0xA1, 0xFF)], SYMBOL, strict=True)),
    "wingdings": str.maketrans("JKLlnoqx§¨àèûüýþ", "☺😐☹•■☐☐☒•☐→→✗✓☒☒"),
}

# Any of `hidden`, `struck`, `font`, `script` (a key of SCRIPTS), and `symbol_font`, which is the
# font of the private codes from F000 only.
Formatting: TypeAlias = dict[str, Any]


def with_inheritance(own: Callable[[str], Formatting]) -> Callable[[str], Formatting]:
    """From what a named style sets itself, with its `parent`, to all that it stands for."""

    @functools.cache
    def inherited(name: str, depth: int = 0) -> Formatting:
        formatting = own(name)
        if depth < 20 and (parent := formatting.pop("parent", "")):  # parents can form a circle
            return inherited(parent, depth + 1) | formatting
        return formatting

    return inherited


def apply_formatting(
    root: Element, formatting_of: Callable[[Element], Formatting], tags: Sequence[str] = ("{*}*",)
) -> list[str]:
    """Rewrites the text in these tags, or in all, as it is shown. Returns notes for the user."""
    stack: list[Formatting] = [{}]
    hidden = {}  # each element, and whether it had text
    for event, element in etree.iterwalk(root, ("start", "end"), tag=tags):
        if event == "start":
            stack.append(stack[-1] | formatting_of(element))
            if stack[-1].get("hidden"):
                hidden[element] = any(map(str.strip, element.itertext(*tags)))
            element.text = element.text and _shown(element.text, stack[-1])
        else:
            stack.pop()
            element.tail = element.tail and _shown(element.tail, stack[-1])
    for element in hidden:
        if all(each in hidden for each in element.iter(*tags)):
            element.clear(keep_tail=True)  # with its footnotes, comments and charts
    return [HIDDEN_NOTE] if any(hidden.values()) else []


def _shown(text: str, formatting: Formatting) -> str:
    if formatting.get("hidden"):
        return ""
    text = text.translate(symbols(formatting.get("font", ""), formatting.get("symbol_font", "")))
    text = markdown.SCRIPTS.get(formatting.get("script", ""), "{}").format(text)
    return markdown.struck(text) if formatting.get("struck") else text


@functools.lru_cache(256)
def symbols(font: str, symbol_font: str = "") -> dict[int, Any]:
    """What the codes show, unless it is themselves: "50 mg" in the Symbol font shows 50 µg."""
    names = (name.lower().removesuffix("mt").strip() for name in (font, symbol_font))
    plain, private = (FONTS.get(name, {}) for name in names)
    codes = plain | {0xF000 + code: symbol for code, symbol in (private or plain).items()}
    if plain is FONTS["symbol"]:
        codes[ord("m")] = "\N{MICRO SIGN}"  # as a keyboard types it; a search takes it for mu
    return codes
