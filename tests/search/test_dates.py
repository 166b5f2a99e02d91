"""Dates and versions, however the question and the document write them."""

from datetime import date

import pytest
from conftest import WordEncoder

from hybrid_retriever import Document, HybridRetriever
from hybrid_retriever.sync import sync
from hybrid_retriever.text.dates import date_terms

DAYS = [date(year, month, day) for year in (2024, 2025) for month in (3, 4) for day in (3, 4, 18)]
FORMS = ["%Y-%m-%d", "%B %d, %Y", "%d %b %Y", "%d.%m.%Y", "%Y%m%d", "log_%Y-%m-%dT10:30:00Z"]


@pytest.mark.parametrize(
    "text",
    [
        *("2025/4/18", "2025_04_18.md", "2025年4月18日", "4/18/2025", "18/04/2025", "18-Apr-2025"),
        *("Friday, April 18th 2025", "the 18th of APRIL, 2025", "Apr. 18,\n2025", "18. April 2025"),
        *("le 18 avril 2025", "18 de abril de 2025", "于2025年04月18日", "(18.4.2025)"),
    ],
)
def test_one_date_has_one_term(text):
    assert list(date_terms(text)) == ["20250418"]


@pytest.mark.parametrize(
    "text",
    [
        *("04/09/2025", "2025-13-01", "2025-04-189", "12025-04-18", "April 118, 2025"),
        *("18 markets 2025", "April 18, 20250", "v1.18.4.2025", "2024-2025"),
    ],
)
def test_what_is_no_date_or_may_be_two_has_none(text):
    assert list(date_terms(text)) == []


@pytest.mark.parametrize("written", FORMS)
def test_each_spelling_finds_each_other(written):
    retriever = HybridRetriever(model=WordEncoder(), language="english")
    retriever.add(Document(f"{day:{written}}: ordered 4 bags.", str(day)) for day in DAYS)
    for asked in FORMS[:-1]:
        found = retriever.search_many([f"what happened on {day:{asked}}?" for day in DAYS], 1)
        assert [hits[0].id for hits in found] == list(map(str, DAYS))


def test_part_of_a_date_finds_the_files_named_by_it(tmp_path):
    for day in DAYS:
        (tmp_path / f"{day}.md").write_text("Fixed the fence.")
    sync(retriever := HybridRetriever(model=None, language="english"), tmp_path)

    def days(query, k):
        return sorted(hit.id[-13:-3] for hit in retriever.search(query, k))

    assert days("what did I do on April 3, 2025?", 1) == ["2025-04-03"]
    assert days("notes from 4 March", 2) == ["2024-03-04", "2025-03-04"]
    assert days("in April 2024", 3) == ["2024-04-03", "2024-04-04", "2024-04-18"]


@pytest.mark.parametrize("heading", ["v{}", "[{}] - 2024-01-05"])
@pytest.mark.parametrize("asked", ["what changed in version {}?", "what changed in v{}?"])
def test_a_version_finds_its_section_of_a_changelog(minilm, heading, asked):
    versions = ["1.0.0", "1.0.1", "1.0.10", "1.1.0"]
    retriever = HybridRetriever(model=minilm)
    retriever.add(Document("Fixed a crash.", each, heading.format(each)) for each in versions)
    retriever.add([Document("What changed in each version is in the version history.", "guide")])
    assert [retriever.search(asked.format(each), 1)[0].id for each in versions] == versions
