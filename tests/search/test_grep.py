import random
import re
import time

import pytest

from hybrid_retriever import Document, HybridRetriever
from hybrid_retriever.errors import InputError
from hybrid_retriever.search import grep
from hybrid_retriever.store.segment import Segment
from hybrid_retriever.sync import sync

WORDS = [
    "reset",
    "Reset",
    "preset2",
    "café",
    "CAFÉ",
    "мир",
    "图书",
    "a.b(c)",
    "x",
    "😀",
    "[Z]",
    "{z}",
]
GAPS = [" ", " ", " ", "", "\n", "\r\n", "\f", "\n\n", "\r"]
REGEXES = [r"^reset", r"reset$", r"^$", r"x*", r"\w+2", r"[\w.]+\(", r"x\s+x", r"[^x]{9}", r"\Ax"]
REGEXES += [r"caf.\W", r"\d", r"мир|图", r"^.$", r"$", r"(?i)CAF"]


def random_text(rng):
    """Some span several blocks, and a rare word lets most blocks be skipped."""
    words = rng.choices([*WORDS, "needle"], [*[200] * len(WORDS), 1], k=rng.choice([0, 1, 9, 3000]))
    gaps = GAPS if rng.random() < 0.8 else [" "]
    return "".join(rng.choice(gaps) + word for word in words) + rng.choice(GAPS) * rng.randint(0, 1)


def scan(documents, pattern):
    for id, text in sorted(documents.items()):
        line = page = 1
        for each in re.finditer(r"(?!\Z)([^\r\n\f]*)(\r\n|[\r\n\f]|\Z)", text):
            if match := pattern.search(each[1]):
                yield (
                    id,
                    line,
                    page if "\f" in text else None,
                    *each.span(1),
                    match.start(),
                    each[1],
                )
            line, page = line + each[2].count("\n"), page + each[2].count("\f")


@pytest.mark.parametrize("seed", range(3))
def test_it_equals_a_plain_scan_under_filters_and_after_edits(seed, tmp_path):
    rng, held = random.Random(seed), {}
    retriever = HybridRetriever(tmp_path if seed else None, model=None)
    for _ in range(5):
        ids = {f"d{rng.randrange(30)}" for _ in range(10)}
        added = [Document(random_text(rng), id, "", {"n": rng.randrange(4)}) for id in sorted(ids)]
        retriever.add(added)
        held |= {each.id: each for each in added}
        retriever.delete(held.pop(rng.choice(sorted(held))).id)
        for _ in range(14):
            is_regex, ignore_case, least = rng.random() < 0.5, rng.random() < 0.4, rng.randrange(3)
            literals = [*WORDS, "needle", "needle", "eset res", "resetreset", "absent"]
            pattern, limit = rng.choice(REGEXES if is_regex else literals), rng.choice([0, 5, 999])
            filter = {"n": {"$gte": least}} if least else None
            texts = {id: each.text for id, each in held.items() if each.metadata["n"] >= least}
            source = pattern if is_regex else re.escape(pattern)
            expected = list(scan(texts, re.compile(source, re.IGNORECASE * ignore_case)))
            found = retriever.grep(pattern, filter, is_regex, ignore_case, limit)
            assert found.total == len(expected), pattern
            fields = [
                (m.id, m.line, m.page, m.start, m.end, m.column, m.text) for m in found.matches
            ]
            assert fields == expected[:limit], pattern


def test_a_match_never_spans_two_documents():
    retriever = HybridRetriever(model=None)
    retriever.add([Document("nee", "a"), Document("", "b"), Document("dle", "c")])
    assert retriever.grep("needle").total == retriever.grep("e.?d", regex=True).total == 0
    assert [each.id for each in retriever.grep("e$", regex=True).matches] == ["a", "c"]


def test_text_without_the_word_or_outside_the_filter_is_not_read(monkeypatch):
    retriever = HybridRetriever(model=None)
    filler = "Some words of no interest.\n" * 400
    retriever.add(
        Document(filler + "haystack" * (n == 7), f"d{n}", "", {"n": n}) for n in range(50)
    )
    retriever.grep("first")
    read, text_between = [], Segment.text_between

    def counted(segment, start, end):
        read.append(end - start)
        return text_between(segment, start, end)

    monkeypatch.setattr(Segment, "text_between", counted)
    assert retriever.grep("HAYSTACK", ignore_case=True).total == 1
    assert retriever.grep("interest.$", {"n": 3}, regex=True).total == 400
    assert sum(read) < 5 * len(filler)


def test_each_line_has_a_link_that_opens_it(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "my notes.md").write_text("# Notes\n\nThe valve leaks.\n")
    (tmp_path / "in" / "parts.csv").write_text("id,text\np1,A pump.\np2,A valve.\n")
    retriever = HybridRetriever(model=None)
    sync(retriever, [tmp_path / "in"])
    retriever.add(Document("One.\fTwo.\nIts valve.", "paged"))
    found = retriever.grep("valve").matches
    assert [each.link for each in found] == ["in/my%20notes.md#L3", "p2#L1", "paged#L2"]
    assert [retriever.excerpt(each.link).text for each in found] == [each.text for each in found]
    assert [each.page for each in found] == [None, None, 2]


@pytest.mark.parametrize("pattern", [r"(a+)+$", r"(a|aa)*c", r"(.*a){25}c", r"^(\w+\s?)*$"])
def test_a_pattern_that_would_backtrack_for_ever_is_answered(pattern):
    retriever = HybridRetriever(model=None)
    retriever.add("a" * 50_000 + "!")
    assert retriever.grep(pattern, regex=True).total == 0


def test_a_slow_pattern_is_stopped(monkeypatch):
    retriever = HybridRetriever(model=None)
    retriever.add("abc")
    monkeypatch.setattr(grep, "MOST_SECONDS", -time.get_clock_info("monotonic").resolution - 1)
    with pytest.raises(InputError, match="simplify it"):
        retriever.grep("a.c", regex=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"pattern": ""}, "not empty"),
        ({"pattern": "a\nb"}, "one line"),
        ({"pattern": b"a"}, "must be a string"),
        ({"pattern": "a" * 1001}, "the limit is 1,000"),
        ({"pattern": "a", "limit": -1}, "limit must be"),
        ({"pattern": "f(", "regex": True}, r"missing \)"),
        ({"pattern": r"(a)\1", "regex": True}, "backreferences"),
        ({"pattern": "(a{1000}){1000}", "regex": True}, "repetition"),
        ({"pattern": r"\bмир\b", "regex": True}, "only ASCII words"),
    ],
)
def test_bad_arguments_are_explained(arguments, message):
    with pytest.raises(InputError, match=message):
        HybridRetriever(model=None).grep(**arguments)
