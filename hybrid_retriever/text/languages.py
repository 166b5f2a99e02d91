"""The languages we know by their function words, and whether a model can read a text."""

import functools
import unicodedata
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import regex
import Stemmer

WORD = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]|[\p{L}\p{M}]+")
SAMPLE_CHARACTERS = 400
KNOWN_SHARE = 0.95  # of a language's function words, in the vocabulary of a model trained on it
MULTILINGUAL = 5  # a model that knows this many languages is trusted with all the others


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
        telling = [word for word in words if len(word) > 2 or len(word.encode()) > 4] or words
        if sum(map(is_one_token, telling)) >= KNOWN_SHARE * len(telling):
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
    users = _users()
    # After the first word, a capital marks a name, as in "Los Angeles".
    plain = {word.lower() for word in words[:1]}.union(words[1:])
    votes = Counter(language for word in plain for language in users.get(word, ()))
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
def _users() -> dict[str, list[str]]:
    users: dict[str, list[str]] = {}
    for language, words in stop_words().items():
        for word in words:
            users.setdefault(word, []).append(language)
    return users
