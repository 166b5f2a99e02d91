import dataclasses
import os
import subprocess
import sys
from datetime import UTC, datetime

import pytest
from conftest import WordEncoder
from haystack import Document, Pipeline
from haystack.components.builders import PromptBuilder
from haystack.components.preprocessors import DocumentSplitter
from haystack.core.errors import SerializationError
from haystack.dataclasses import ByteStream
from haystack.document_stores.errors import DuplicateDocumentError
from haystack.document_stores.in_memory import InMemoryDocumentStore
from haystack.document_stores.types import DuplicatePolicy, FilterPolicy
from haystack.errors import FilterError
from haystack.utils.filters import document_matches_filter
from hypothesis import given, settings
from hypothesis import strategies as st

from hybrid_retriever import HybridRetriever
from hybrid_retriever.errors import InputError, StorageError
from hybrid_retriever.integrations.haystack import HaystackRetriever, HaystackWriter

ALLOWED = ["hybrid_retriever.integrations.haystack"]
LONG = "\n\n".join(f"Step {n}: " + "turn the valve slowly. " * 30 for n in range(20))
DATES = ["2024-01-01", "2024-01-01T00:00:00", "2024-01-01T00:00:00Z", "2024-01-01T02:00:00+02:00"]
DATES += ["2024-01-01T00:00+02:00", "2024-01-01 01:00", datetime(2024, 1, 1, 2)]
DATES += [datetime(2024, 1, 1, tzinfo=UTC)]
VALUES = {
    "number": [None, 0, 1, 2, 2.5, True, False, -1],
    "when": [None, *DATES],
    "mixed": [None, "", "a", ["a"], [None], [], 1, DATES[:1], "1"],
    "person": [None, "a", {"name": "a"}, {"name": None}, [{"name": "a"}], {"name": DATES[3]}],
}
META = [{}, *({key: value} for key, values in VALUES.items() for value in values)]
META += [dict(zip(VALUES, row, strict=False)) for row in zip(*VALUES.values(), strict=False)]
VARIED = [Document(id=str(n), content="note", meta=meta) for n, meta in enumerate(META)]


def where(field, operator, value):
    return {"field": field, "operator": operator, "value": value}


def comparisons(fields, operators, values):
    return st.builds(where, st.sampled_from(fields), st.sampled_from(operators), values)


def groups(members):
    operators, conditions = st.sampled_from(["AND", "OR", "NOT"]), st.lists(members, max_size=3)
    return st.fixed_dictionaries({"operator": operators, "conditions": conditions})


FIELDS = [*(f"meta.{key}" for key in VALUES), "meta.person.name", "number"]
SCALARS = st.sampled_from([None, 0, 1, True, 2.5, "", "a", *DATES])
ORDERS = ["<", "<=", ">", ">="]
FILTERS = st.recursive(
    comparisons(FIELDS, ["==", "!="], SCALARS)
    | comparisons(FIELDS, ["in", "not in"], st.lists(SCALARS, max_size=3))
    | comparisons(["meta.number"], ORDERS, st.sampled_from([None, 0, 1, 2.5, True]))
    | comparisons(["meta.when"], ORDERS, st.sampled_from([None, *DATES])),
    groups,
    max_leaves=4,
)


@pytest.fixture(scope="module")
def varied():
    retriever = HybridRetriever(model=None)
    HaystackWriter(retriever).run(VARIED)
    return retriever


def found(component, query="note", **arguments):
    documents = component.run(query, **arguments)["documents"]
    return {each.id: dataclasses.replace(each, score=None) for each in documents}


@settings(max_examples=400)
@given(FILTERS)
def test_filters_agree_with_haystack(varied, filters):
    expected = {each.id for each in VARIED if document_matches_filter(filters, each)}
    assert found(HaystackRetriever(varied, top_k=100), filters=filters).keys() == expected


@pytest.mark.parametrize(
    "filters",
    [
        where("content", "==", "note"),
        where("id", "in", ["1"]),
        where("blob.mime_type", "==", "a"),
        where("meta.mixed", "==", ["a"]),
        where("meta.mixed", "in", "a"),
        where("meta.mixed", "like", "a"),
        where("meta.mixed", ">", "a"),
        where("meta.number", ">", [1]),
        {"field": "meta.number", "operator": "=="},
        {"operator": "XOR", "conditions": []},
        {"operator": "AND", "conditions": [{}]},
        {"number": 1},
    ],
)
def test_what_cannot_be_translated_is_an_error(varied, filters):
    with pytest.raises(FilterError):
        HaystackRetriever(varied, filters=filters)
    merging = HaystackRetriever(varied, where("number", "==", 1), filter_policy=FilterPolicy.MERGE)
    with pytest.raises(InputError):
        merging.run("note", filters=filters)


def test_a_call_widens_the_filter_only_by_an_explicit_policy(varied):
    fixed, wider = where("meta.number", "==", 2), where("meta.number", ">=", 2)

    def numbers(filters, policy=None):
        component = HaystackRetriever(varied, fixed, filter_policy=policy)
        return {each.meta["number"] for each in found(component, filters=filters).values()}

    assert numbers(wider) == numbers({}) == numbers(None, FilterPolicy.REPLACE) == {2}
    assert numbers(wider, FilterPolicy.REPLACE) == {2, 2.5}


async def test_pipelines_run_serialise_and_load(tmp_path, minilm):
    HybridRetriever(tmp_path, model=minilm).close()
    retriever = HybridRetriever(tmp_path, rrf_k=30)
    indexing = Pipeline()
    indexing.add_component("split", DocumentSplitter(split_length=4))
    indexing.add_component("write", HaystackWriter(retriever, DuplicatePolicy.SKIP))
    indexing.connect("split", "write")
    indexing = Pipeline.loads(indexing.dumps(), allowed_modules=ALLOWED)
    text = "Invoices go out monthly. Reset the router first."
    documents = [Document(content=text, meta={"tenant": name}) for name in ("acme", "bolt")]
    assert indexing.run({"documents": documents}) == {"write": {"documents_written": 4}}
    assert await indexing.run_async({"documents": documents}) == {"write": {"documents_written": 0}}

    asking = Pipeline()
    filters = where("meta.tenant", "==", "bolt")
    asking.add_component("find", HaystackRetriever(retriever, filters, 1, FilterPolicy.MERGE))
    template = "{% for d in documents %}{{ d.meta.tenant }}: {{ d.content }}{% endfor %}"
    asking.add_component("prompt", PromptBuilder(template, required_variables="*"))
    asking.connect("find", "prompt")
    loaded = Pipeline.loads(asking.dumps(), allowed_modules=ALLOWED)
    assert loaded.dumps() == asking.dumps()
    assert loaded.get_component("find").search_kwargs == {"rrf_k": 30}
    question = {"query": "When am I billed?"}
    expected = {"prompt": {"prompt": "bolt: Invoices go out monthly. "}}
    assert loaded.run(question) == await loaded.run_async(question) == expected


def test_what_cannot_be_loaded_is_not_saved(tmp_path):
    with pytest.raises(SerializationError, match="memory"):
        HaystackWriter(HybridRetriever(model=None)).to_dict()
    with pytest.raises(SerializationError, match="model object"):
        HaystackRetriever(HybridRetriever(tmp_path / "kb", model=WordEncoder())).to_dict()
    with pytest.raises(StorageError, match="no index"):
        HaystackRetriever(tmp_path / "typo")


def test_a_splitters_chunks_come_back_whole():
    splitter = DocumentSplitter(split_length=900, split_overlap=50)
    chunks = splitter.run([Document(content=LONG, meta={"on": DATES[-1]})])["documents"]
    retriever = HybridRetriever(model=WordEncoder())
    HaystackWriter(retriever).run(chunks)
    assert retriever.info()["passages"] > len(chunks) > 1
    assert found(HaystackRetriever(retriever), "valve") == {chunk.id: chunk for chunk in chunks}


def test_passages_of_one_file_are_distinct_documents():
    retriever = HybridRetriever(model=None)
    retriever.add({"id": "manual", "text": LONG})
    passages = found(HaystackRetriever(retriever), "valve", top_k=5).values()
    assert len(passages) == 5
    for passage in passages:
        assert passage.meta["source_id"] == "manual"
        assert LONG.startswith(passage.content, passage.meta["split_idx_start"])
        assert passage.content != LONG


@pytest.mark.parametrize("policy", [DuplicatePolicy.SKIP, DuplicatePolicy.OVERWRITE])
def test_duplicates_are_handled_as_by_haystacks_store(policy):
    retriever, store = HybridRetriever(model=None), InMemoryDocumentStore()
    for ids in ("ab", "bcc"):
        batch = [Document(id=id, content=f"note {ids} {n}") for n, id in enumerate(ids)]
        written = HaystackWriter(retriever).run(batch, policy)["documents_written"]
        assert written == store.write_documents(batch, policy)
    assert found(HaystackRetriever(retriever)) == store.storage


@pytest.mark.parametrize(
    ("last", "error"),
    [
        (Document(id="old", content="note"), DuplicateDocumentError),
        (Document(id="new", content="note"), DuplicateDocumentError),
        (Document(content=None), InputError),
        (Document(content="note", blob=ByteStream(b"x")), InputError),
        (Document(content="note", meta={"set": {1}}), InputError),
    ],
)
def test_a_refused_batch_writes_nothing(last, error):
    writer = HaystackWriter(HybridRetriever(model=None), DuplicatePolicy.FAIL)
    writer.run([Document(id="old", content="note")])
    with pytest.raises(error):
        writer.run([Document(id="new", content="note"), last])
    assert len(writer.retriever) == 1


def test_another_models_embeddings_never_reach_the_index():
    encoder = WordEncoder()
    writer = HaystackWriter(HybridRetriever(model=encoder))
    with pytest.warns(UserWarning, match="left out"):
        writer.run([Document(id="a", content="desk", embedding=[1.0] * encoder.dimension)])
    assert (encoder.documents, writer.retriever.get("a").embedding) == (["desk", "desk"], None)


def test_importing_the_adapter_starts_no_telemetry(tmp_path):
    program = (
        "import hybrid_retriever.integrations.haystack, haystack.telemetry._telemetry as module\n"
        "assert module.telemetry is None"
    )
    environment = {**os.environ, "HOME": str(tmp_path)}
    del environment["HAYSTACK_TELEMETRY_ENABLED"]
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
    assert not (tmp_path / ".haystack").exists()


def test_documents_keep_the_models_own_embeddings_and_a_scope_only_reads(tmp_path):
    index = HybridRetriever(tmp_path, model=WordEncoder())
    vector = WordEncoder().encode_queries(["desk"])[0].tolist()
    documents = [Document(id=id, content="desk", embedding=vector, meta={"id": id}) for id in "ab"]
    HaystackWriter(index).run(documents)
    assert index.get("a").embedding == vector
    scoped = HaystackRetriever(index.scoped({"id": "b"}))
    assert [document.id for document in scoped.run("desk")["documents"]] == ["b"]
    with pytest.raises(SerializationError, match="Scope"):  # never saved as the whole index
        scoped.to_dict()
    with pytest.raises(InputError, match="read-only"):
        HaystackWriter(scoped.retriever)


def test_a_correction_reaches_the_prompt():
    index = HybridRetriever(model=WordEncoder())
    index.add("Prednisolone is taken with food.")
    found = HaystackRetriever(index).run("prednisone")["documents"]
    prompt = PromptBuilder("{% for each in found %}{{ each.content }}{% endfor %}").run(found=found)
    assert '"prednisone" to mean "prednisolone"' in prompt["prompt"]
    assert found[0].meta["corrections"] == {"prednisone": "prednisolone"}


def test_a_filter_cannot_pretend_to_hide_a_passage_by_its_source_id():
    index = HybridRetriever(model=None)
    HaystackWriter(index).run([Document(id="c", content="Salaries.", meta={"source_id": "x"})])
    index.add({"id": "pay", "text": "Salaries rose."})
    search = HaystackRetriever(index).run
    assert [each.id for each in search("salaries", where("source_id", "==", "x"))["documents"]] == [
        "c"
    ]
    with pytest.raises(InputError, match="'source_id'"):
        search("salaries", where("meta.source_id", "!=", "pay"))
