"""Any history of writes, against a dict of documents and an index built afresh from it."""

import shutil
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from conftest import WordEncoder
from filter_oracle import MODES, filters, matches, metadatas
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from hybrid_retriever import Document, HybridRetriever
from hybrid_retriever.errors import InputError
from hybrid_retriever.filters.language import keys_of, parse_filter
from hybrid_retriever.write import embedding

IDS = [*"abcdefgh", "ab", "é", "😀"]
WORDS = ["oak", "desk", "wool", "rug", "tin", "cup", "jam", "café", "E1042", "73914"]
EVERYTHING = 1000

ids = st.sampled_from(IDS)
queries = st.lists(st.sampled_from(WORDS), min_size=1, max_size=3).map(" ".join)
mistyped = st.lists(st.sampled_from([*WORDS, "deks", "wooll"]), min_size=1, max_size=3).map(
    " ".join
)
options = st.fixed_dictionaries(
    {"mode": st.sampled_from(MODES), "k": st.integers(1, 8)},
    optional={"unit": st.just("document"), "phrases": st.sampled_from(WORDS)},
)
documents = st.builds(
    Document,
    text=st.lists(st.sampled_from(WORDS), max_size=20).map(" ".join),
    id=ids,
    title=st.sampled_from(["", "", "oak", "tin jam"]),
    metadata=metadatas,
)


def opened(path=None):
    return HybridRetriever(path, model=WordEncoder(dimension=8), passage_tokens=8)


def fresh(documents):
    retriever = opened()
    retriever.add(documents)
    return retriever


def ranked(hits):
    return [(hit.id, hit.start, hit.text, hit.metadata, hit.score, hit.legs) for hit in hits]


class Index(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.model = {}

    def teardown(self):
        shutil.rmtree(self.root)

    def open(self, path):
        """The reader stands for another process: it learns of each commit from the folder."""
        self.path, self.writer = path, opened(path)
        self.reader = opened(path) if path else self.writer

    @initialize(on_disk=st.booleans(), filler=st.sampled_from([0, 40]), wait=st.booleans())
    def create(self, on_disk, filler, wait):
        self.open(self.root / "index" if on_disk else None)
        # Beside a larger segment, small ones stay unmerged and deletions stay masks.
        texts = [" ".join(WORDS[n % 9 :][:3]) for n in range(filler)]
        self.add(
            [Document(text, f"{n}", metadata={"a": n % 3}) for n, text in enumerate(texts)], wait
        )

    @rule(
        batch=st.lists(documents, min_size=1, max_size=5, unique_by=lambda each: each.id),
        wait=st.booleans(),
    )
    def add(self, batch, wait=True):
        added = sum(each.id not in self.model for each in batch)
        unchanged = sum(repr(self.model.get(each.id)) == repr(each) for each in batch)
        result = self.writer.add(iter(batch), wait=wait)
        assert result == (added, len(batch) - added - unchanged, unchanged)
        self.model |= {each.id: each for each in batch}
        assert not (wait and any(self.reader.explain("oak", each.id).is_pending for each in batch))

    @precondition(lambda self: self.reader.pending())
    @rule(by_reader=st.booleans())
    def catch_up(self, by_reader):
        pending = self.reader.pending()
        assert (self.reader if by_reader else self.writer).catch_up() == pending
        assert self.reader.pending() == 0

    @precondition(lambda self: self.reader.pending())
    @rule()
    def catch_up_one_step(self):
        def interrupt(count):
            raise KeyboardInterrupt

        pending = self.reader.pending()
        with patch.object(embedding, "FIRST_STEP", 1), pytest.raises(KeyboardInterrupt):
            self.writer.catch_up(progress=interrupt)
        assert self.reader.pending() < pending

    @precondition(lambda self: self.model)
    @rule(data=st.data(), metadata=metadatas)
    def upsert_metadata(self, data, metadata):
        old = self.model[data.draw(st.sampled_from(sorted(self.model)))]
        self.add([Document(old.text, old.id, old.title, metadata)])

    @rule(document=documents)
    def refused_add(self, document):
        with pytest.raises(InputError):
            self.writer.add([document, {"text": None}])

    @rule(doomed=st.lists(ids | st.integers(0, 39).map(str), max_size=12))
    def delete(self, doomed):
        assert self.writer.delete(doomed) == len(self.model.keys() & doomed)
        self.model = {id: each for id, each in self.model.items() if id not in doomed}

    @rule(filter=filters)
    def delete_by_filter(self, filter):
        metadatas = [each.metadata for each in self.model.values()]
        tests = [{key: {"$exists": True}} for key in keys_of(parse_filter(filter))]
        if self.model and not all(any(matches(t, each) for each in metadatas) for t in tests):
            with pytest.raises(InputError, match="no document has"):
                self.writer.delete(filter=filter)
            return
        kept = {id: each for id, each in self.model.items() if not matches(filter, each.metadata)}
        assert self.writer.delete(filter=filter) == len(self.model) - len(kept)
        self.model = kept

    @rule(method=st.sampled_from(["compact", "reindex"]))
    def merge(self, method):
        getattr(self.writer, method)()
        assert self.writer.info()["segments"] == bool(self.model)

    @precondition(lambda self: self.path)
    @rule()
    def reopen(self):
        self.writer.close()
        self.writer, self.reader = self.reader, opened(self.path)

    @rule()
    def save_and_use_the_copy(self):
        path = Path(tempfile.mkdtemp(dir=self.root))
        self.writer.save(path)
        assert HybridRetriever.check(path) == []
        self.open(path)

    @rule(query=queries, filter=filters, mode=st.sampled_from(MODES), k=st.integers(1, 5))
    def filtered_search(self, query, filter, mode, k):
        mode = "sparse" if self.reader.pending(filter) else mode
        allowed = [each for each in self.model.values() if matches(filter, each.metadata)]
        expected = {
            each.id
            for each in allowed
            if (mode != "sparse" and (each.text or each.title))
            or {*query.split()} & {*each.text.split(), *each.title.split()}
        }
        hits = self.reader.search(query, EVERYTHING, filter=filter, mode=mode)
        assert {hit.id for hit in hits} == expected
        assert len(self.reader.search(query, k, filter=filter, mode=mode)) == min(k, len(hits))

    @rule(query=mistyped, filter=filters | st.just({"a": {"$ne": 1}}), options=options, id=ids)
    def a_filter_is_a_wall(self, query, filter, options, id):
        """Hits, ranks, scores, explanations and contexts are those of the allowed documents."""
        alone = fresh(each for each in self.model.values() if matches(filter, each.metadata))
        if self.reader.pending(filter):
            return
        hits = self.reader.search(query, filter=filter, **options)
        assert ranked(hits) == ranked(alone.search(query, **options))
        context = self.reader.context(query, 30, filter=filter, **options)
        assert context == alone.context(query, 30, **options)
        if len(alone):  # an index that never held a vector has no dense leg to describe
            for each in [id, *(hit.id for hit in hits[:2])]:
                why = self.reader.explain(query, each, filter=filter, **options)
                assert why == alone.explain(query, each, **options)

    @invariant()
    def equals_a_fresh_build(self):
        assert len(self.reader) == len(self.model)
        assert all(self.reader.get(id) == self.model.get(id) for id in IDS)
        query, vector = " ".join(WORDS), np.arange(1, 9)
        caught_up, rebuilt = self.reader, fresh(self.model.values())
        if self.reader.pending():  # keywords are exact at once, and a copy that catches up is too
            hits = self.reader.search(query, EVERYTHING, mode="sparse")
            assert ranked(hits) == ranked(rebuilt.search(query, EVERYTHING, mode="sparse"))
            self.reader.save(path := tempfile.mkdtemp(dir=self.root))
            caught_up = opened(path)
            assert caught_up.catch_up() == self.reader.pending()
        hits = caught_up.search(query, EVERYTHING, embedding=vector)
        assert ranked(hits) == ranked(rebuilt.search(query, EVERYTHING, embedding=vector))
        assert all(self.model[hit.id].text[hit.start : hit.end] == hit.text for hit in hits)

    @invariant()
    def has_no_orphans(self):
        if self.path:
            assert len([*self.path.glob("*.segment")]) == self.reader.info()["segments"]


TestIndex = Index.TestCase
TestIndex.settings = settings(max_examples=25, stateful_step_count=20)
