"""Drops text that a context already has from a copy, another format, or a quote in a mail.

Equal words under different titles or headings are different facts, and are kept.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import TypeAlias

import regex

from hybrid_retriever.documents import Hit
from hybrid_retriever.text.boundaries import Span
from hybrid_retriever.text.outline import without_anchors

# What one format writes and another does not: a link's target, a tag, a role, a directive.
MARKUP = regex.compile(
    r"\]\([^()\s]*\)|<[/\w][^<>\n]{0,200}>"
    r"|:[\w:]{1,20}:`(?:~[\w.]*\.)?|^ *\.\. .*|^ *```.*",
    regex.MULTILINE,
)
WORDS = regex.compile(r"[\p{L}\p{M}\p{N}]+|[<>%\p{Sc}☐☑☒]|-(?=\d)")
# Formats wrap their lines differently, so only a stop or a blank line ends a statement.
STATEMENT = regex.compile(
    r"(?P<heading>^#{1,6} [^\n]*)|\S.*?(?:(?<!\.)[.!?](?=\s)|[。！？]|(?=\n\s*\n|\n[|#])|\Z)",
    regex.DOTALL | regex.MULTILINE,
)
SECTION_NUMBER = regex.compile(r"^(?:\d+\.)+\d* ")
MAIL_FORMATS = ("eml", "mbox", "msg")
MAIL_HEADER = regex.compile(r"(?:# .*\s*)?(?:(?:From|To|Cc|Date): .*\s*)*")
# Lines that start with ">", or, as Outlook quotes, all that follows another mail's header.
MAIL_QUOTE = regex.compile(
    r"^(?:.*: *\n\s*)?(?:>.*\n*)+|^(?:[-_]{2}.*\s*)?(?:From|Von|De|Da|Van) ?: .*\n\w+ ?: (?s:.*)",
    regex.MULTILINE,
)
# Without the quoted mail's header.
QUOTED_LINE = regex.compile(r"^[> ]*+(?![-_]{2}|\w+ ?: )(.*[^\s:])\s*$", regex.MULTILINE)
FEWEST_QUOTED_WORDS = 6  # fewer, such as "Yes, I agree", may be another person's too

Names: TypeAlias = tuple[str, ...]  # a title and the headings under it, normalised


class Deduplicator:
    """What a context holds so far. `query_terms_in` gives the query's terms that a text has."""

    def __init__(self, query_terms_in: Callable[[str], frozenset[str]]) -> None:
        self._query_terms = query_terms_in
        self._passages: set[object] = set()
        self._texts: defaultdict[str, list[tuple[str, str]]] = defaultdict(list)  # by name
        self._sections: defaultdict[Names, list[tuple[Hit, Names, str]]] = defaultdict(list)
        self._mail = self._quoted = ""  # all the words of mails, and those that they quote

    def add(self, hit: Hit, headings: tuple[str, ...], text: str) -> None:
        """Record a passage of `hit`'s document."""
        self._passages.add(self._key(hit, headings, text))
        for name in _names(hit):
            self._texts[name].append((_format(hit), text))
        path = _path(hit, headings)
        self._sections[path[-2:]].append((hit, path, text))
        if _format(hit) in MAIL_FORMATS:
            self._mail += _mail_words(text)
            self._quoted += _mail_words(" ".join(each[0] for each in _mail_quotes(text)))

    def unseen_span(self, hit: Hit) -> Span | None:
        """The part of `hit.text` that is still worth adding."""
        if self._key(hit, hit.headings, hit.text) in self._passages:
            return None
        same_name = (each for name in sorted(_names(hit)) for each in self._texts[name])
        versions = [text for format, text in same_name if format != _format(hit)]
        versions += self._in_book_or_chapter(hit)
        if versions:
            return self._new_statements(hit.text, versions)
        return self._new_in_mail(hit.text) if _format(hit) in MAIL_FORMATS else (0, len(hit.text))

    def _new_in_mail(self, text: str) -> Span | None:
        """A quote repeats any mail in the context. A sender's own words repeat only a quote."""
        pieces: list[tuple[int, int, bool]] = []  # start, end, and whether it is new
        start = MAIL_HEADER.match(text).end()
        for quote in [*_mail_quotes(text), None]:
            own = text[start : quote.start() if quote else None].rstrip()
            if (words := _mail_words(own)).strip():
                is_new = len(words.split()) < FEWEST_QUOTED_WORDS or words not in self._quoted
                pieces.append((start, start + len(own), is_new))
            for line in QUOTED_LINE.finditer(text, *quote.span()) if quote else ():
                pieces.append((line.start(), line.end(1), _mail_words(line[1]) not in self._mail))
            start = quote.end() if quote else start
        new = [piece for piece in pieces if piece[2]]
        if new == pieces:
            return 0, len(text)
        return (0 if new[0] == pieces[0] else new[0][0], new[-1][1]) if new else None

    def _in_book_or_chapter(self, hit: Hit) -> Iterator[str]:
        """A manual often comes both whole and as a file for each chapter."""
        path = _path(hit, hit.headings)
        for other, its_path, text in self._sections[path[-2:]] if len(path) > 1 else ():
            shorter, longer = sorted((path, its_path), key=len)
            if other.id != hit.id and shorter != longer and longer[-len(shorter) :] == shorter:
                yield text

    def _new_statements(self, text: str, versions: list[str]) -> Span | None:
        seen = "".join(map(_normalized, versions))
        pieces = (each for each in STATEMENT.finditer(text) if not each["heading"])
        statements = [each for each in pieces if _normalized(each[0]).strip()]
        new = [each for each in statements if _normalized(each[0]) not in seen]
        if len(new) == len(statements):
            return 0, len(text)
        if 2 * sum(len(each[0]) for each in new) < len(text):
            # The same passage, but for its markup or for an edit. Edits with a query term stay.
            new = [each for each in new if self._query_terms(each[0])]
        return (new[0].start(), new[-1].end()) if new else None

    def _key(self, hit: Hit, headings: tuple[str, ...], text: str) -> object:
        """Copies differ in their file names, so only the query's terms in such a name count."""
        subject = self._query_terms(hit.title) if text.strip() and _is_file_name(hit) else hit.title
        return subject or "", headings, " ".join(text.split())


def _mail_quotes(text: str) -> Iterator[regex.Match]:
    yield from MAIL_QUOTE.finditer(text, MAIL_HEADER.match(text).end())


def _mail_words(text: str) -> str:
    return _normalized(text.replace(">", " "))


def _is_file_name(hit: Hit) -> bool:
    """Whether the document has no title of its own, and goes by its file's name."""
    if hit.origin:
        return hit.title == hit.origin.path.rpartition("/")[2]
    return hit.title == hit.id.rpartition("/")[2] and " " not in hit.title


def _format(hit: Hit) -> str:
    return hit.origin.format if hit.origin else ""


def _names(hit: Hit) -> set[str]:
    """Another format of a page has the same title, or the same name before its endings."""
    stem = hit.id.rpartition("/")[2]
    stem = regex.sub(r"(?:\.[A-Za-z]\w{1,7}){1,2}$", "", stem)
    return {_normalized(hit.title), _normalized(stem)} - {_normalized("")}


def _path(hit: Hit, headings: tuple[str, ...]) -> Names:
    names = (SECTION_NUMBER.sub("", name) for name in (hit.title, *headings))
    return tuple(dict.fromkeys(map(_normalized, names)))


def _normalized(text: str) -> str:
    words = WORDS.findall(MARKUP.sub(" ", without_anchors(text)).casefold())
    return f" {' '.join(words)} "
