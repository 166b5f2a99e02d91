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
from hybrid_retriever.text.language_detection import stemmed_languages, stop_words

VERSION = 6  # raise it with any change to the terms produced: stored postings are then rebuilt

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
GROUPED = r"(?<!\d,)\d{1,3}(?:,\d{3})++(?!,?\d)(?:\.\d++)?"  # 12,500
TOKEN = regex.compile(
    rf"(?P<unspaced>{UNSPACED}\p{{M}}*+)+"
    rf"|(?:(?<![\p{{L}}\p{{N}}_])(?:_++|--|[.$@\#])(?=\p{{L}}))?(?P<word>{GROUPED}"
    rf"|{LETTERS}(?:(?:[-./@\\']|::?|_++){LETTERS}){{0,30}}(?:(?:\+\+?|\#)(?![\p{{L}}\p{{N}}]))?"
    r"|\p{Emoji_Presentation})_*+",
    regex.VERSION1,
)
# Punctuation that people may leave out: Wi-Fi, COVID-19, 12,500, U.S.A.
OPTIONAL = regex.compile(r"(?<!\d)-|-(?!\d)|,|(?<=^\p{L}(?:\.\p{L})*)\.(?=\p{L}(?:\.\p{L})*$)")
ACRONYMS = regex.compile(r"\p{Lu}{2,}s")
# Hebrew and Arabic join "and", "the" and prepositions to the next word.
PROCLITIC = regex.compile(r"(?:[ובכלמשה]|[بفك]?ال|لل|و)(?=\p{L}{3})")
# A word or an identifier that could be misspelled, unlike one with a digit.
SPELLED = rf"[\p{{L}}--{UNSPACED}][[\p{{L}}\p{{M}}]--{UNSPACED}]*+"
NAME = regex.compile(
    rf"(?<![\p{{L}}\p{{M}}\p{{N}}]){SPELLED}(?:_++{SPELLED})*+(?:['’]t\b)?(?!\p{{N}})",
    regex.VERSION1,
)
NAME_SEPARATORS = regex.compile(r"_+|(?<=\p{Ll})(?=\p{Lu})")
SHORTEST_WORD, LONGEST_WORD = 3, 64  # that a typo is corrected to
# An identifier is split at these in turn, and the parts of each level are terms.
SEPARATORS = [
    re.compile(r"[/@\\:',]+"),
    re.compile(r"\.(?:(?<!\d\.)|(?!\d))"),  # 3.14 and 192.168.0.1 stay whole
    re.compile(r"-"),
    re.compile(r"_+"),
    regex.compile(
        r"(?<=\p{Ll})(?=\p{Lu})|(?<=\p{Lu})(?=\p{Lu}\p{Ll}{2})|(?<=\p{L})(?=\d)|(?<=\d)(?=\p{L})"
    ),
]
LONGEST_IDENTIFIER = 200  # longer runs are data, such as base64, and are not split or stemmed
INVISIBLE = regex.compile(r"[\p{Default_Ignorable_Code_Point}\u0640--\u200b]", regex.VERSION1)
# Marks are accents in these scripts, or optional vowels. In Indic ones and Thai they are letters.
ACCENTS = regex.compile(r"(?<=[\p{Latin}\p{Greek}\p{Arabic}\p{Hebrew}е])\p{Mn}+")
STROKES = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "ı": "i", "æ": "ae", "œ": "oe", "ى": "ي"})
PUNCTUATION = str.maketrans("’ʼ‐‑", "''--", "™®©")
ONLY_LETTERS = regex.compile(r"[\p{L}\p{M}]+")
DIGIT = regex.compile(r"\d")
PLAIN_WORD = regex.compile(r"[\p{L}\p{N}][\p{L}\p{N}\p{M}]*")


# Cutting at a separator, or trimming the joiners at a chunk's end, changes no term.
SEPARATOR, JOINER, LETTER = range(3)


def _byte_classes(joiners: str = "", signs: str = "") -> bytes:
    special = dict.fromkeys(joiners, JOINER) | dict.fromkeys(signs, LETTER)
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

    def words(self, chunk: str) -> list[str]:
        """What a query's typos may be corrected to."""
        return []

    def is_stop_word(self, chunk: str, starts_sentence: bool) -> bool:
        return False


class StandardAnalyzer(Analyzer):
    classes = _byte_classes(joiners="-./@\\':,$", signs="+#_")

    def __init__(self, language: str | None) -> None:
        languages = stemmed_languages()
        if language is not None and language not in languages:
            raise InputError(
                f"unknown language {language!r}; use one of {', '.join(languages)}, or None for "
                "no stemming (Chinese, Japanese, Korean and Thai need no setting)"
            )
        self.stamp = f"standard {VERSION} {language} {Stemmer.version() if language else ''}"
        self._stem: Callable[[str], str] = (
            Stemmer.Stemmer(language, 0).stemWord if language else str
        )
        self._stop_words = {fold(word) for word in stop_words().get(language or "", ())}

    def terms(self, chunk: str) -> list[Term]:
        if chunk.isascii() and _is_simple(chunk) and len(chunk) < LONGEST_IDENTIFIER:
            return [(self._stem(chunk.lower()), WORD)]  # a shortcut for most chunks
        terms: list[Term] = []
        for match in TOKEN.finditer(_normalize(chunk)):
            if match["unspaced"]:
                letters = match.captures("unspaced")
                terms += [(letter, WORD) for letter in letters]
                terms += [(first + second, 0) for first, second in pairwise(letters)]
            elif len(word := match["word"]) >= LONGEST_IDENTIFIER:
                terms.append((fold(word), WORD))
            else:
                self._split_identifier(self._without_clitics(word) if "'" in word else word, terms)
                if word != match[0]:  # .NET and __init__ are more than net and init
                    terms.append((fold(match[0]), VARIANT))
        return terms

    def words(self, chunk: str) -> list[str]:
        if chunk.isascii() and chunk.isalpha() and chunk[1:].islower():
            words = [chunk.lower()]  # a shortcut for most chunks
        else:
            names = NAME.findall(_normalize(chunk))
            words = [fold(word) for name in names for word in {name, *NAME_SEPARATORS.split(name)}]
        return [word for word in words if SHORTEST_WORD <= len(word) <= LONGEST_WORD]

    def is_stop_word(self, chunk: str, starts_sentence: bool) -> bool:
        """Capitals mark a name: the "IT" budget, vitamin "A", "The Who"."""
        word = _normalize(chunk).strip("\"'.,;:!?()¿¡«»“”„").removesuffix("'s")
        is_capital_anyway = starts_sentence or word == "I"
        is_name = word[1:].isupper() or (word[:1].isupper() and not is_capital_anyway)
        return not is_name and fold(word) in self._stop_words

    def _without_clitics(self, word: str) -> str:
        """Leaves the noun of "baker's", and of "l'homme" in French."""
        word = word[:-2] if word.endswith(("'s", "'S")) else word
        article, _, rest = word.partition("'")
        return rest if len(rest) > 2 and fold(article) in self._stop_words else word

    def _split_identifier(
        self, word: str, terms: list[Term], depth: int = 0, role: int = COUNTED
    ) -> None:
        if ACRONYMS.fullmatch(word):  # no stemmer takes GPUs for a plural
            singular, plural = self._term(word[:-1]), self._term(word)
            terms += [(singular, role | POSITIONAL), *[(plural, VARIANT)] * (plural != singular)]
            return
        term = self._term(word)
        if not _is_simple(word):
            start = len(SEPARATORS) - 1 if word.isalnum() else depth
            for level in range(start, len(SEPARATORS)):
                if len(parts := SEPARATORS[level].split(word)) > 1:
                    terms.append((term, role))
                    for part in parts:
                        self._split_identifier(part, terms, level + 1, 0)
                    return
        terms.append((term, role | POSITIONAL))
        if word.count(".") > 1:  # only numbers still have dots here; "2.1" should find 2.1.0
            terms.append((term.rpartition(".")[0], 0))
        if not word.isascii() and _is_wordlike(word):
            terms += [(other, VARIANT) for other in self._variants(word) if other != term]

    def _term(self, word: str) -> str:
        folded = fold(word if word.isalnum() else OPTIONAL.sub("", word))
        return self._stem(folded) if _is_wordlike(folded) else folded

    def _variants(self, word: str) -> list[str]:
        # Folding first lets "cafe" find "café", but hides endings that are spelled with accents.
        variants = [fold(self._stem(word.lower()))]
        word = fold(word)
        while len(variants) <= 3 and (prefix := PROCLITIC.match(word)):
            word = word[prefix.end() :]
            variants.append(self._term(word))
        return list(dict.fromkeys(variants))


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
    text = text.replace("\\_", "_")  # as converters write max\_retry\_count in Markdown
    if text.isascii():
        return text
    return unicodedata.normalize("NFKC", INVISIBLE.sub("", text).translate(PUNCTUATION))


def fold(word: str) -> str:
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
