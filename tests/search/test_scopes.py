"""A scope, held to an index of only its documents; and the calls that list what an index holds."""

import pickle
import random
from datetime import date

import pytest
from conftest import WordEncoder

from hybrid_retriever import HybridRetriever, Scope, evaluate
from hybrid_retriever.errors import InputError
from hybrid_retriever.filters.key_counts import MOST_VALUES
from hybrid_retriever.filters.language import parse_filter
from hybrid_retriever.store import snapshot
from hybrid_retriever.store.segment import Segment

WORDS = ["refund", "invoice", "salary", "holiday", "laptop", "password", "contract", "travel"]


def notes(count=90):
    rng = random.Random(0)
    for number in range(count):
        tenant = rng.choice("ab")
        secret = {"merger": "planned"} if tenant == "b" else {}
        words = rng.choices([*WORDS, *["takeover"] * len(secret)], k=rng.randint(2, 12))
        metadata = {"tenant": tenant, "year": 2020 + number % 3, **secret}
        yield {"id": f"{tenant}é{number}", "text": " ".join(words), "metadata": metadata}


def built(documents, path=None):
    retriever, documents = HybridRetriever(path, model=WordEncoder()), list(documents)
    for first in range(0, len(documents), 25):
        retriever.add(documents[first : first + 25])
    return retriever


def answers(reader):
    ids = [note["id"] for note in notes()]
    widening = {"$or": [{"tenant": "b"}, {"year": 2021}]}
    found = []
    for query in ("refund travel", "takeover", "takeovre", "pasword"):
        for options in ({}, {"filter": widening}, {"rankings": {"clicks": ids}}):
            hits = reader.search(query, 20, **options)
            found.append([(hit.id, round(hit.score, 6), hit.corrections) for hit in hits])
        found.append(reader.context(query, 100).text)
        found.append([str(reader.explain(query, id)) for id in ids[:6]])
        found.append(reader.embed([query]).tolist())
    return [
        found,
        [[hit.id for hit in hits] for hits in reader.search_many(WORDS)],
        [(reader.get(id), id in reader) for id in ids],
        (len(reader), reader.count(widening), list(reader.ids()), reader.present(ids)),
        (reader.grep("re"), reader.grep("t.k", widening, True), reader.metadata_strings("tenant")),
        [(reader.outline(id), reader.excerpt(f"{id}#L1")) for id in ids],
        (reader.unknown_keys({"merger": 1, "year": 1}), reader.metadata_keys()),
        [reader.info()[name] for name in ("documents", "passages", "pending")],
    ]


def test_a_scope_answers_as_an_index_of_only_its_documents():
    whole = built(notes())
    own = [note for note in notes() if note["metadata"]["tenant"] == "a"]
    scope = whole.scoped({"tenant": "a"})
    assert answers(scope) == answers(built(own)) != answers(whole)
    inner = scope.scoped({"$or": [{"tenant": "b"}, {"year": 2021}]})
    assert answers(inner) == answers(built(n for n in own if n["metadata"]["year"] == 2021))
    assert evaluate(scope, ["refund"], [[own[0]["id"], "bé1"]]).missing == ["bé1"]


def test_nothing_widens_a_scope(tmp_path):
    whole, filter = built(notes(), tmp_path), {"tenant": {"$in": ["a"]}}
    scope = whole.scoped(filter)
    filter["tenant"]["$in"].append("b")
    assert len(scope) == len(pickle.loads(pickle.dumps(scope))) == whole.count({"tenant": "a"})
    for missing in (None, {}, "", [], {"tenant": {}}, {"$and": []}):
        with pytest.raises(InputError):
            whole.scoped(missing)
    assert len(whole.scoped({"tenant": None})) == 0
    assert isinstance(scope, Scope)
    assert {name for name in dir(scope) if name[0] != "_"} == {
        *("search", "search_many", "asearch", "context", "explain", "embed", "ranking", "analyzer"),
        *("get", "ids", "count", "present", "pending", "unknown_keys", "metadata_keys"),
        *("grep", "outline", "excerpt", "metadata_strings"),
        *("info", "has_model", "options", "scoped"),
    }


def test_a_scope_follows_writes_even_within_a_get(monkeypatch):
    whole = HybridRetriever(model=None, k1=2)
    scope = whole.scoped({"tenant": "a"})
    whole.add({"id": "x", "text": "open", "metadata": {"tenant": "a"}})
    whole.configure(k1=1)
    assert (scope.get("x").text, scope.ranking.k1) == ("open", 1)

    def moved_first(id, get=whole.backend.get):
        whole.add({"id": "x", "text": "secret", "metadata": {"tenant": "b"}})
        return get(id)

    monkeypatch.setattr(whole.backend, "get", moved_first)
    assert scope.get("x") is None


def test_ids_come_in_order_and_from_one_snapshot():
    retriever = built(notes())
    expected = sorted(note["id"] for note in notes())
    retriever.delete(expected.pop(7))
    ids = retriever.ids()
    retriever.delete(filter={"tenant": "a"})
    retriever.compact()
    assert list(ids) == expected
    assert list(retriever.ids({})) == [id for id in expected if id[0] == "b"]
    assert (list(retriever.ids({"tenant": "a"})), retriever.count({"tenant": "a"})) == ([], 0)


def test_metadata_keys_tell_kinds_and_the_values_that_are_few():
    retriever = HybridRetriever(model=None)
    for first in (0, MOST_VALUES):  # few in each segment, and many in all
        numbers = range(first, first + MOST_VALUES)
        retriever.add({"text": "x", "metadata": {"n": n, "odd": n % 4 == 1}} for n in numbers)
    extras = {"odd": 1, "to": [{"day": date(2025, 1, 2)}, {"day": None}], "prose": "long " * 99}
    retriever.add({"text": "y", "metadata": extras})
    assert retriever.metadata_keys() == [
        ("odd", 101, ["boolean", "number"], [False, True, 1]),
        ("n", 100, ["number"], []),
        ("prose", 1, ["string"], []),
        ("to", 1, ["list"], []),
        ("to.day", 1, ["date", "null"], [date(2025, 1, 2), None]),
    ]
    assert retriever.metadata_keys({"n": {"$lt": 2}})[0] == ("n", 2, ["number"], [0, 1])


def tenants(count=10):
    retriever = HybridRetriever(model=None)
    metadata = ({"tenant": n % count, "Shelf": {"row": n % 7}, f"only{n}": 1} for n in range(200))
    retriever.add({"id": n, "text": "note", "metadata": each} for n, each in enumerate(metadata))
    return retriever


def test_a_small_scope_reads_only_its_own_metadata_and_once_for_many_keys(monkeypatch):
    scope, reads, read = tenants().scoped({"tenant": 3}), [], Segment.bare_metadata
    assert len(scope) == 20
    monkeypatch.setattr(Segment, "all_metadata", None)
    monkeypatch.setattr(Segment, "bare_metadata", lambda *given: reads.append(1) or read(*given))
    keys = dict.fromkeys(["colour", "only3", "only4", "shelf.row", "shelf.side"], 1)
    assert scope.unknown_keys(keys) == ["colour", "only4", "shelf.side"]
    assert set(scope.ids({"shelf.row": 3, "colour": {"$ne": 1}})) == {"3", "73", "143"}
    assert len(reads) == 20


def test_a_scope_keeps_few_filters_and_cannot_push_out_anothers():
    retriever = tenants()
    [whole] = retriever.local.store.snapshot().parts
    quiet, busy = (parse_filter({"tenant": n}) for n in (1, 2))
    kept = whole.within(quiet)
    for number in range(100):
        retriever.scoped({"tenant": 2}).count({"Shelf.row": number})
    assert whole.within(quiet) is kept
    assert len(whole.within(busy)._filtered) == snapshot.MOST_FILTERS_IN_SCOPE
    for number in range(100):  # one that is in use stays, whatever else is asked
        retriever.count({"Shelf.row": number})
        assert whole.within(quiet) is kept


@pytest.mark.parametrize("values", [[*range(2000)], ["x" * 50_000]])
def test_large_filters_are_not_kept(values, monkeypatch):
    monkeypatch.setattr(snapshot, "FILTER_BYTES", 50_000)
    retriever = tenants()
    [whole] = retriever.local.store.snapshot().parts
    assert retriever.count({"tenant": 1}) == retriever.count({"only1": {"$in": [1, *values]}}) + 19
    assert list(whole._filtered) == [parse_filter({"tenant": 1})]
