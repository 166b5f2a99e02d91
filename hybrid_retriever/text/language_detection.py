"""Tells the languages of a text, of a collection, and of a model's vocabulary."""

import functools
import math
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import regex
import Stemmer

from hybrid_retriever.errors import StorageError

T = TypeVar("T")

WORD = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]|[\p{L}\p{M}]+")
SAMPLE_CHARACTERS = 400
KNOWN_SHARE = 0.95  # of a language's function words, in the vocabulary of a model trained on it
MULTILINGUAL = 5  # a model that knows this many languages is trusted with all the others

SNIPPETS = 256
SNIPPETS_OF_ONE_TEXT = 16  # so that one long document does not outvote many others
PROSE_SHARE = 0.25  # of a snippet's bytes; code, numbers and lists of names have less
LEAST_WORDS = 3
CONFIDENCE = 0.8

# Between spaces and plain punctuation, unlike the words in code, paths and addresses.
LATIN_WORD = regex.compile(
    r"""(?<![^\s"(«„“¿¡*])\p{Latin}[\p{Latin}\p{M}'’-]*+(?=[.,;:!?")»”“*]*+(?!\S))"""
)
OTHER_WORD = regex.compile(r"[[\p{L}\p{M}]--\p{Latin}]{2,}", regex.VERSION1)
# The identifier knows more, but on short texts its dialects take votes from these. A language that
# is not listed passes for its nearest relative.
NAMES = dict(
    pair.split(":")
    for pair in """
    af:afrikaans am:amharic ar:arabic az:azerbaijani be:belarusian bg:bulgarian bn:bengali
    ca:catalan cs:czech cy:welsh da:danish de:german el:greek en:english eo:esperanto es:spanish
    et:estonian eu:basque fa:persian fi:finnish fr:french ga:irish gu:gujarati ha:hausa he:hebrew
    hi:hindi hr:croatian hu:hungarian hy:armenian id:indonesian is:icelandic it:italian ja:japanese
    ka:georgian kk:kazakh km:khmer kn:kannada ko:korean lo:lao lt:lithuanian lv:latvian
    ml:malayalam mn:mongolian mr:marathi mt:maltese my:burmese ne:nepali nl:dutch no:norwegian
    or:odia pa:punjabi pl:polish pt:portuguese ro:romanian ru:russian si:sinhala sk:slovak
    sl:slovenian so:somali sq:albanian sr:serbian st:sesotho sv:swedish sw:swahili ta:tamil
    te:telugu th:thai tl:tagalog tr:turkish uk:ukrainian ur:urdu uz:uzbek vi:vietnamese yo:yoruba
    zh:chinese zu:zulu
    """.split()  # noqa: SIM905
)
NO_LANGUAGE = ("zxx", "la")  # Latin is mostly lorem ipsum, or the terms of medicine and law


@functools.cache
def stop_words() -> dict[str, list[str]]:
    """Closed-class words only: published lists also hold words such as "home" and "test"."""
    lines = Path(__file__).with_name("stop_words.txt").read_text("utf-8").splitlines()
    return {name: words.split() for name, words in (line.split(":") for line in lines)}


@functools.cache
def stemmed_languages() -> list[str]:
    """Those that `language=` takes."""
    return sorted(set(Stemmer.algorithms()) & stop_words().keys())


def languages_known(is_one_token: Callable[[str], bool]) -> list[str]:
    """The languages of a model, told from its vocabulary. Empty means no restriction."""
    known = []
    for language, words in stop_words().items():
        # Every vocabulary has the short letter groups of its own alphabet.
        distinctive = [word for word in words if len(word) > 2 or len(word.encode()) > 4] or words
        if sum(map(is_one_token, distinctive)) >= KNOWN_SHARE * len(distinctive):
            known.append(language)
    return known if len(known) < MULTILINGUAL else []


def is_foreign(text: str, languages: tuple[str, ...]) -> bool | None:
    """Whether `text` is in none of `languages`. None if it gives too little evidence."""
    if not languages:
        return False
    words = WORD.findall(text[:SAMPLE_CHARACTERS])
    if not text.isascii():
        scripts = _scripts(languages)
        if 2 * sum(_script(word[0]) not in scripts for word in words) > len(words):
            return True
    by_word = _languages_by_word()
    # After the first word, a capital marks a name, as in "Los Angeles".
    plain = {word.lower() for word in words[:1]}.union(words[1:])
    votes = Counter(language for word in plain for language in by_word.get(word, ()))
    own = max(votes.pop(language, 0) for language in languages)
    lead = max(votes.values(), default=0) - own
    # One word proves nothing: "die casting" is English, and "was" is German too.
    return lead > 0 if abs(lead) > 1 else None


def _script(letter: str) -> str:
    script = unicodedata.name(letter, "").partition(" ")[0]
    return "CJK" if script in ("HIRAGANA", "KATAKANA") else script


@functools.cache
def _scripts(languages: tuple[str, ...]) -> set[str]:
    return {_script(word[0]) for language in languages for word in stop_words()[language]}


@functools.cache
def _languages_by_word() -> dict[str, list[str]]:
    by_word: dict[str, list[str]] = {}
    for language, words in stop_words().items():
        for word in words:
            by_word.setdefault(word, []).append(language)
    return by_word


def sample_evenly(items: Sequence[T], most: int) -> list[T]:
    """Up to `most` items. Offsets by the golden ratio keep the sample from following a cycle."""
    if len(items) <= most:
        return list(items)
    golden = (math.sqrt(5) - 1) / 2
    return [items[int((step + step * golden % 1) * len(items) / most)] for step in range(most)]


def language_shares(texts: Iterable[str], least_foreign: float) -> dict[str, float]:
    """The share of each language, commonest first. Text that is in none makes up the rest.

    Where other languages cannot pass `least_foreign` together, only English is counted, which
    saves loading the identifier.
    """
    snippets = sample_evenly([snippet for text in texts for snippet in _snippets(text)], SNIPPETS)
    unclear = [each for each in snippets if is_foreign(each, ("english",)) is not False]
    votes = Counter(english=len(snippets) - len(unclear))
    prose = [words for words in map(_prose, unclear) if words]
    if len(prose) > least_foreign * len(snippets):
        votes.update(filter(None, map(_identify, prose)))
    return {language: count / len(snippets) for language, count in votes.most_common() if count}


def _snippets(text: str) -> list[str]:
    count = max(1, round(len(text) / SAMPLE_CHARACTERS))
    starts = sample_evenly(
        range(0, count * SAMPLE_CHARACTERS, SAMPLE_CHARACTERS), SNIPPETS_OF_ONE_TEXT
    )
    return [text[start : start + SAMPLE_CHARACTERS] for start in starts]


def _prose(snippet: str) -> list[str]:
    """Its words, if it has enough that are not names."""
    least = PROSE_SHARE * _size(snippet.split())
    if _size(other := OTHER_WORD.findall(snippet)) > least:
        return list(other)
    words = LATIN_WORD.findall(snippet)
    is_prose = len(set(words)) >= LEAST_WORDS and _size(filter(str.islower, words)) > least
    return words if is_prose else []


def _size(words: Iterable[str]) -> int:
    return len("".join(words).encode())


def _identify(words: list[str]) -> str | None:
    code, confidence = _identifier().classify(" ".join(words))
    if code in NO_LANGUAGE:
        return None
    if OTHER_WORD.match(words[0]):  # whatever it is, it is not English
        return NAMES[code] if confidence >= CONFIDENCE else "other"
    # Names say nothing of the text around them, so the other words must agree.
    plain = dict(_identifier().rank(" ".join(filter(str.islower, words))))
    return NAMES[code] if confidence >= CONFIDENCE and plain[code] >= plain["en"] else None


@functools.cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    try:
        identifier = LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
    except OSError as error:  # it unpacks its tables there
        raise StorageError(
            f"cannot use the system's temporary folder to identify a language ({error}); "
            "set TMPDIR, or name both the model and the language"
        ) from error
    identifier.set_languages([*NAMES, *NO_LANGUAGE])
    return identifier
