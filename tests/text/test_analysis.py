import json

import pytest
import Stemmer
from conftest import shared
from hypothesis import given
from hypothesis import strategies as st

from hybrid_retriever import HybridRetriever, HybridRetrieverError
from hybrid_retriever.sparse.postings import ROLE_BITS, Chunks, term_hash
from hybrid_retriever.text.analyzers import make_analyzer
from hybrid_retriever.text.language_detection import stop_words


def assert_first(query, first, *others, **options):
    retriever = HybridRetriever(model=None, **options)
    retriever.add([first, *others])
    best, *rest = retriever.search(query, mode="sparse")
    assert best.text == first, query
    assert all(hit.score < best.score for hit in rest), query


def test_the_shared_keyword_cases():
    for line in shared("cases/keyword_cases.jsonl").read_text("utf-8").splitlines():
        case = json.loads(line)
        assert_first(case["query"], case["first"], *case["others"])


@pytest.mark.parametrize(
    "case",
    [
        ("ERR_NAME_TAKEN", "Got net::ERR_NAME_TAKEN.", "The name is taken: ERR_TAKEN_NAME."),
        ("CVE-2021-44228", "Fixes CVE-2021-44228.", "Fixes CVE-2021-44832 and 44228."),
        ("0x80070005", "Error 0x80070005, denied.", "Error 0x80070057, denied."),
        ("parsedate", "See src/util/parseDate.ts", "See src/util/parseTime.ts"),
        ("http server", "class HTTPServer:", "class FTPClient:"),
        ("2.0.1", "Tagged v2.0.1-rc1", "Tagged v2.1.0-rc1"),
        ("version 2.1", "Version 2.1.0", "Version 1.2.0"),
        ("مستشفي", "مستشفى", "مدرسة"),
        ("10.0.0.7", "Bound to 10.0.0.7:8080", "Bound to 10.0.7.0:8080"),
        ("ops@example.org", "Write to ops@example.org.", "Write to org@example.ops."),
        ("F#", "Written in F#.", "Written in F."),
        ("--no-cache", "Pass --no-cache here.", "Pass no --cache here."),
        ("__init__", "Define __init__ first.", "Define init first."),
        (".NET", "Built on .NET today", "Built on net today"),
        ("--force", "Pass --force here.", "Pass force here."),
        ("$HOME", "Go to $HOME now.", "Go to home now."),
        ("GPU", "Two GPUs.", "Two CPUs."),
        ("gpus", "Two GPUs.", "Two fans."),
        ("SLAs", "One SLA.", "One NDA."),
        ("wifi", "The Wi-Fi is down.", "The lift is down."),
        ("e-mail", "Send an email.", "Send a parcel."),
        ("checkin", "Late check-in.", "Late check."),
        ("covid19", "After COVID-19.", "After COVID."),
        ("USA", "Made in the U.S.A. today", "Made in the U.K. today"),
        ("U.K.", "Made in the UK.", "Made in the EU."),
        ("12500", "It costs 12,500.", "It costs 12,600."),
        ("48,000", "It costs 48000.", "It costs 48."),
        ("1234567.89", "It costs $1,234,567.89.", "It costs $1,234,567.98."),
        ("200", "Sizes 100,200,300.", "Sizes 100,300."),
        ("الفندق", "والفندق", "والمطار"),
        ("بالفندق", "فندق", "مطار"),
        ("ספרייה", "בספרייה", "במסעדה"),
        ("הספרייה", "ובספרייה", "ובמסעדה"),
        ("ids", "List the IDs.", "List the names."),
        ("vitamin a", "Take vitamin A daily.", "Take vitamin D daily."),
        ("how do I zip?", "Zip it up before you send the files to us.", "I think I can, I said."),
        ("type I diabetes", "On type I diabetes.", "On type II diabetes."),
        ("The Who", "The Who played.", "The band played."),
        ("US exports", "US exports rose.", "UK exports rose."),
        ("what is a gasket?", "A gasket seals.", "What is it? What is a what?"),
        ("strasse", "Die Straße.", "Die Gasse."),
        ("istanbul", "İSTANBUL", "ANKARA"),
        ("lodz", "Łódź", "Kraków"),
        ("οδος", "Ὁδός", "Πόλη"),
        ("елка", "Ёлка", "Сосна"),
        ("мой", "мой", "мои"),
        ("كتاب", "كِتَاب", "قَلَم"),
        ("2024", "عام ٢٠٢٤", "عام ٢٠٢٣"),
        ("コーヒー", "ｺｰﾋｰを飲む", "ヒーローを見る"),
        ("acme", "Acme™ glue", "Apex™ glue"),
        ("homme", "Voici l’homme.", "Voici l’enfant."),
        ("🔥", "All 🔥 here", "All 🌊 here"),
    ],
    ids=lambda case: case[0],
)
def test_finds(case):
    assert_first(*case)


@pytest.mark.parametrize(
    ("language", "query", "first", "other"),
    [
        ("german", "wo sind die Häuser", "Ein Haus.", "Wo sind die Bäume?"),
        ("french", "quels chevaux", "Le cheval.", "Quels chiens."),
        ("spanish", "las canciones", "Una canción.", "Las casas."),
        ("russian", "где книги", "Старая книга.", "Где стол?"),
        ("turkish", "kitaplar", "Eski kitap.", "Eski masa."),
        ("turkish", "kız", "Kızların evi.", "Eski masa."),
        ("finnish", "kylä", "Asun kylässä.", "Asun talossa."),
        ("italian", "dell'università", "Una università.", "Dell'acqua."),
    ],
)
def test_stems_and_stop_words_follow_the_language(language, query, first, other):
    assert_first(query, first, other, language=language)


def test_every_snowball_language_has_stop_words():
    variants = {"porter", "dutch_porter"}
    assert set(Stemmer.algorithms()) - variants <= stop_words().keys()


def test_an_unknown_language_lists_the_known_ones(tmp_path):
    with pytest.raises(HybridRetrieverError, match=r"'klingon'.*german"):
        HybridRetriever(tmp_path / "kb", language="klingon")
    assert not (tmp_path / "kb").exists()


def test_parts_of_an_identifier_add_no_length():
    retriever = HybridRetriever(model=None)
    retriever.add(["set max_retry_count now", "set limit now"])
    first, second = retriever.search("set", mode="sparse")
    assert first.score == second.score


def test_a_custom_analyzer_is_used_and_asked_for_again(tmp_path):
    def by_commas(text):
        return [part.strip() for part in text.split(",")]

    with HybridRetriever(tmp_path, model=None, analyzer=by_commas) as retriever:
        retriever.add(["red wine, bread", "red, wine"])
    with pytest.raises(HybridRetrieverError, match="analyzer"):
        HybridRetriever(tmp_path)
    [hit] = HybridRetriever(tmp_path, analyzer=by_commas).search("red wine")
    assert hit.text == "red wine, bread"


tricky = st.text(
    st.sampled_from("aAbs1 .-_:/+#$@'’,\n\0é\u0301\u00ad猫İ™=\u0338") | st.characters(codec="utf-8")
)


@given(st.lists(st.tuples(tricky, tricky), max_size=4), st.sampled_from(["standard", "plain"]))
def test_the_bulk_path_gives_the_terms_of_the_query_path(passages, name):
    analyzer = make_analyzer(name, "english")
    stream = Chunks.of(analyzer, passages).tokens(analyzer)
    expected = [
        (term_hash(term), role & 3)
        for pair in passages
        for chunk in analyzer.chunks(" ".join(pair))
        for term, role in analyzer.terms(chunk)
    ]
    assert (
        list(zip(stream.terms[stream.tokens >> ROLE_BITS], stream.tokens & 3, strict=True))
        == expected
    )
