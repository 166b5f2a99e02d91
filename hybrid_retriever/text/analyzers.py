"""Turns text into terms, the same way for passages and for queries."""

import functools
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Literal, TypeAlias

import regex
import Stemmer

from hybrid_retriever.errors import InputError
from hybrid_retriever.text.languages import stop_words

VERSION = 5  # raise it with any change to the terms produced: stored postings are then rebuilt

# What a term does in a passage. A plain word does both. An identifier counts once, as a whole,
# while its parts hold the positions, so that "retry count" is a phrase in max_retry_count.
POSITIONAL, COUNTED = 1, 2
WORD = POSITIONAL | COUNTED
VARIANT = 4  # another way to write a term: it does neither, and a phrase does not require it

Term: TypeAlias = tuple[str, int]
AnalyzerLike: TypeAlias = Literal["standard", "plain"] | Callable[[str], Iterable[str]]

UNSPACED = (
    r"[[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
    r"&&[\p{Lo}\p{Nl}ー々]]"
)
LETTERS = rf"[[\p{{L}}\p{{N}}]--{UNSPACED}][[\p{{L}}\p{{N}}\p{{M}}]--{UNSPACED}]*+"
TOKEN = regex.compile(
    rf"(?P<unspaced>{UNSPACED}\p{{M}}*+)+"
    rf"|{LETTERS}(?:(?:[-./@\\']|::?|_++){LETTERS}){{0,30}}(?:(?:\+\+?|\#)(?![\p{{L}}\p{{N}}]))?"
    r"|\p{Emoji_Presentation}",
    regex.VERSION1,
)
# An identifier comes apart at these joints, loosest first, and each stage is a term.
JOINTS = [
    re.compile(r"[/@\\:']+"),
    re.compile(r"\.(?:(?<!\d\.)|(?!\d))"),  # 3.14 and 192.168.0.1 stay whole
    re.compile(r"-"),
    re.compile(r"_+"),
    regex.compile(
        r"(?<=\p{Ll})(?=\p{Lu})|(?<=\p{Lu})(?=\p{Lu}\p{Ll}{2})|(?<=\p{L})(?=\d)|(?<=\d)(?=\p{L})"
    ),
]
LONGEST_IDENTIFIER = (
    200  # longer runs are data, such as base64: one term, neither split nor stemmed
)
INVISIBLE = regex.compile(r"[\p{Default_Ignorable_Code_Point}\u0640--\u200b]", regex.VERSION1)
# Marks are accents in these scripts, or optional vowels. In Indic scripts and Thai they spell.
ACCENTS = regex.compile(r"(?<=[\p{Latin}\p{Greek}\p{Arabic}\p{Hebrew}е])\p{Mn}+")
STROKES = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "ı": "i", "æ": "ae", "œ": "oe", "ى": "ي"})
PUNCTUATION = str.maketrans("’ʼ‐‑", "''--", "™®©")
ONLY_LETTERS = regex.compile(r"[\p{L}\p{M}]+")
HYPHENATED = regex.compile(r"\p{L}+-\p{L}+")  # perhaps one word, broken at the end of a line
DIGIT = regex.compile(r"\d")
PLAIN_WORD = regex.compile(r"[\p{L}\p{N}][\p{L}\p{N}\p{M}]*")


# Cutting at a separator, or trimming what cannot begin or end a word, changes no term.
SEPARATOR, JOINER, SUFFIX, LETTER = range(4)


def _byte_classes(joiners: str = "", suffixes: str = "") -> bytes:
    special = dict.fromkeys(joiners, JOINER) | dict.fromkeys(suffixes, SUFFIX)
    characters = map(chr, range(128))
    known = [LETTER if each.isalnum() else special.get(each, SEPARATOR) for each in characters]
    return bytes(known + [LETTER] * 128)


class Analyzer(ABC):
    """Analysis in two steps, so that the costly second runs once for each distinct chunk."""

    stamp: str  # equal stamps give equal terms
    classes: bytes | None = None  # of each byte; with them, passages are cut by a kernel

    def chunks(self, text: str) -> Iterable[str]:
        return text.split()

    @abstractmethod
    def terms(self, chunk: str) -> list[Term]: ...

    def is_stop_word(self, chunk: str, starts_sentence: bool) -> bool:
        return False


class StandardAnalyzer(Analyzer):
    classes = _byte_classes(joiners="-./@\\':_", suffixes="+#")

    def __init__(self, language: str | None) -> None:
        languages = sorted(set(Stemmer.algorithms()) & stop_words().keys())
        if language is not None and language not in languages:
            raise InputError(
                f"unknown language {language!r}; use one of {', '.join(languages)}, or None for "
                "no stemming (Chinese, Japanese, Korean and Thai need no setting)"
            )
        self.stamp = f"standard {VERSION} {language} {Stemmer.version() if language else ''}"
        self._stem: Callable[[str], str] = (
            Stemmer.Stemmer(language, 0).stemWord if language else str
        )
        self._stop_words = {_fold(word) for word in stop_words().get(language or "", ())}

    def terms(self, chunk: str) -> list[Term]:
        if chunk.isascii() and _is_simple(chunk) and len(chunk) < LONGEST_IDENTIFIER:
            return [(self._stem(chunk.lower()), WORD)]  # most chunks; the long way would agree
        terms: list[Term] = []
        for match in TOKEN.finditer(_normalize(chunk)):
            if match.lastindex:
                letters = match.captures("unspaced")
                terms += [(letter, WORD) for letter in letters]
                terms += [(first + second, 0) for first, second in pairwise(letters)]
            elif len(word := match[0]) >= LONGEST_IDENTIFIER:
                terms.append((_fold(word), WORD))
            else:
                self._take_apart(self._without_clitics(word) if "'" in word else word, terms)
        return terms

    def is_stop_word(self, chunk: str, starts_sentence: bool) -> bool:
        """Capitals mark a name: the "IT" budget, vitamin "A", "The Who"."""
        word = _normalize(chunk).strip("\"'.,;:!?()¿¡«»“”„").removesuffix("'s")
        is_name = word[1:].isupper() or (word[:1].isupper() and not starts_sentence)
        return not is_name and _fold(word) in self._stop_words

    def _without_clitics(self, word: str) -> str:
        """Leaves the noun of "baker's", and of "l'homme" in French."""
        word = word[:-2] if word.endswith(("'s", "'S")) else word
        article, _, rest = word.partition("'")
        return rest if len(rest) > 2 and _fold(article) in self._stop_words else word

    def _take_apart(
        self, word: str, terms: list[Term], joint: int = 0, role: int = COUNTED
    ) -> None:
        folded = _fold(word)
        if HYPHENATED.fullmatch(folded):
            folded = folded.replace("-", "")
        term = self._stem(folded) if _is_wordlike(folded) else folded
        if not _is_simple(word):
            for level in range(len(JOINTS) - 1 if word.isalnum() else joint, len(JOINTS)):
                if len(parts := JOINTS[level].split(word)) > 1:
                    terms.append((term, role))
                    for part in parts:
                        self._take_apart(part, terms, level + 1, 0)
                    return
        terms.append((term, role | POSITIONAL))
        if word.count(".") > 1:  # only numbers still have dots here; "2.1" should find 2.1.0
            terms.append((term.rpartition(".")[0], 0))
        # Folding first lets "cafe" find "café", but hides endings that are spelled with accents.
        if (
            not word.isascii()
            and word.isalpha()
            and (stem := _fold(self._stem(word.lower()))) != term
        ):
            terms.append((stem, VARIANT))


class PlainAnalyzer(Analyzer):
    """Lower-cases, and splits at anything but letters and digits."""

    stamp = f"plain {VERSION}"
    classes = _byte_classes()

    def terms(self, chunk: str) -> list[Term]:
        return [(word.lower(), WORD) for word in PLAIN_WORD.findall(chunk)]


class CustomAnalyzer(Analyzer):
    """A user's function from a text to its terms."""

    def __init__(self, function: Callable[[str], Iterable[str]]) -> None:
        self._function = function
        # Code cannot be stored, so it is recognised by what it does.
        probe = "The Cafés' libraries ran 2 getUser_ID-checks (v1.2), не так ли? 图书馆"
        self.stamp = f"custom {VERSION} {self.chunks(probe)}"

    def chunks(self, text: str) -> list[str]:
        result = self._function(text) if text else []
        terms = list(result)
        if isinstance(result, str) or not all(isinstance(term, str) for term in terms):
            raise InputError("an analyzer must return a list of strings")
        return terms

    def terms(self, chunk: str) -> list[Term]:
        return [(chunk, WORD)]


def make_analyzer(analyzer: AnalyzerLike, language: str | None) -> Analyzer:
    if callable(analyzer):
        return CustomAnalyzer(analyzer)
    if analyzer not in ("standard", "plain"):
        raise InputError(f'analyzer must be "standard", "plain" or a function, not {analyzer!r}')
    return _built_in(analyzer, language)


@functools.cache
def _built_in(name: str, language: str | None) -> Analyzer:
    return StandardAnalyzer(language) if name == "standard" else PlainAnalyzer()


def _normalize(text: str) -> str:
    if text.isascii():
        return text
    return unicodedata.normalize("NFKC", INVISIBLE.sub("", text).translate(PUNCTUATION))


def _fold(word: str) -> str:
    if word.isascii():
        return word.lower()
    bare = ACCENTS.sub("", unicodedata.normalize("NFD", word.casefold())).translate(STROKES)
    bare = DIGIT.sub(lambda digit: str(unicodedata.decimal(digit[0], 0)), bare)
    return unicodedata.normalize("NFC", bare)


def _is_simple(word: str) -> bool:
    return (word.isalpha() and (word[1:].islower() or word.isupper())) or word.isdigit()


def _is_wordlike(word: str) -> bool:
    """Whether to stem it. A code such as E1234s or ERR_TIMEOUTS must match exactly."""
    return word.isalpha() or (not word.isascii() and bool(ONLY_LETTERS.fullmatch(word)))
