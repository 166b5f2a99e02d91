"""A scope, held to an index of only its documents; and the calls that list what an index holds."""

import pickle
import random
from datetime import date

import pytest
from conftest import WordEncoder

from hybrid_retriever import HybridRetriever, Scope, evaluate
from hybrid_retriever.errors import InputError
from hybrid_retriever.filters.key_counts import MOST_VALUES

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
