from datetime import date
from pathlib import Path

import numpy as np
import pytest
from conftest import WordEncoder
from langchain_core.documents import Document
from langchain_core.embeddings import DeterministicFakeEmbedding, Embeddings
from langchain_core.indexing import InMemoryRecordManager, index
from langchain_core.language_models import ParrotFakeChatModel
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import ConfigurableField, RunnablePassthrough
from langchain_tests.integration_tests import (
    RetrieversIntegrationTests,
    VectorStoreIntegrationTests,
)
from pydantic import ValidationError

from hybrid_retriever import HybridRetriever
from hybrid_retriever.errors import InputError, ModelError
from hybrid_retriever.integrations.langchain import (
    LangChainEncoder,
    LangChainRetriever,
    LangChainVectorStore,
)

NOTES = [
    Document("Reset the router.", id="a", metadata={"tenant": "acme", "year": 2023}),
    Document("Reset the password.", id="b", metadata={"tenant": "acme", "year": 2024}),
    Document("Reset the vault.", id="c", metadata={"tenant": "bolt", "year": 2024}),
    Document("Invoices go out monthly.", id="d"),
]
LONG = "\n\n".join(f"Step {n}: " + "turn the valve slowly. " * 30 for n in range(20))


class WordEmbeddings(Embeddings):
    """A user's own class, which does not say what model it runs."""

    def embed_documents(self, texts):
        return [vector.tolist() for vector in WordEncoder().encode_queries(texts)]

    def embed_query(self, text):
        return self.embed_documents([text])[0]


def ids(documents):
    return "".join(sorted(document.id for document in documents))


@pytest.fixture
def store():
    return LangChainVectorStore.from_documents(NOTES, WordEmbeddings())


class TestStandardRetriever(RetrieversIntegrationTests):
    retriever_constructor = LangChainRetriever
    retriever_query_example = "reset"

    @property
    def retriever_constructor_params(self):
        return {"retriever": LangChainRetriever.from_documents(NOTES, WordEmbeddings()).retriever}


class TestStandardVectorStore(VectorStoreIntegrationTests):
    @pytest.fixture
    def vectorstore(self):
        return LangChainVectorStore(self.get_embeddings())


async def test_a_chain_with_a_real_model(minilm):
    retriever = LangChainRetriever.from_documents(NOTES, model=minilm, k=1)
    chain = (
        {"context": retriever | (lambda found: found[0].page_content), "q": RunnablePassthrough()}
        | ChatPromptTemplate.from_template("{q} {context}")
        | ParrotFakeChatModel()
        | StrOutputParser()
    )
    expected = "When am I billed? Invoices go out monthly."
    assert chain.invoke("When am I billed?") == await chain.ainvoke("When am I billed?") == expected


@pytest.mark.parametrize("options", [{}, {"unit": "passage"}, {"diversity": 0.1}])
def test_long_chunks_come_back_once_and_whole(options):
    metadata = {"span": (1, (2, 3)), "on": date(2024, 1, 2), "deep": [{"pair": (1, 2)}]}
    chunks = [Document(f" {LONG} {n} ", id=str(n), metadata=metadata) for n in range(4)]
    retriever = LangChainRetriever.from_documents(chunks, model=WordEncoder(), k=3)
    assert retriever.retriever.info()["passages"] > 40
    found = retriever.invoke("valve", **options)
    assert len(set(ids(found))) == len(found) == 3
    assert all(document in chunks for document in found)
    assert len(retriever.invoke("valve", k=9, **options)) == 4


def test_chunks_rank_as_documents_and_the_query_is_embedded_once():
    class Counting(WordEncoder):
        def encode_queries(self, texts):
            queries.extend(texts)
            return super().encode_queries(texts)

    queries = []
    texts = [LONG.replace("slowly", f"w{n % 3} slowly", 40 * n) for n in range(6)]
    store = LangChainVectorStore.from_texts(texts, model=Counting())
    expected = [(hit.id, hit.score) for hit in store.retriever.search("w1", 4, unit="document")]
    queries.clear()
    found = store.similarity_search_with_score("w1", 4)
    assert [(document.id, score) for document, score in found] == expected
    assert queries == ["w1"]


def test_a_file_gives_several_passages_to_a_query_that_shares_no_word():
    core = HybridRetriever(model=WordEncoder())
    core.add(LONG)
    assert len(LangChainRetriever(retriever=core, k=3).invoke("absent")) == 3


def test_files_come_as_passages_beside_chunks():
    core = HybridRetriever(model=None)
    core.add({"id": "manual", "title": "Manual", "text": LONG, "metadata": {"team": "ops"}})
    retriever = LangChainRetriever(retriever=core, k=100)
    retriever.add_documents([Document(LONG, id="chunk")])
    found = retriever.invoke("valve")
    assert [each for each in found if each.id == "chunk"] == [Document(LONG, id="chunk")]
    passages = [each for each in found if each.id == "manual"]
    assert len(passages) > 10
    for passage in passages:
        assert LONG.startswith(passage.page_content, passage.metadata.pop("start_index"))
        assert passage.metadata == {"title": "Manual", "team": "ops"}


@pytest.mark.parametrize("change", ["move", "rewrite", "delete"])
def test_a_write_between_search_and_get_leaks_nothing(change):
    class Raced(HybridRetriever):
        def get(self, id):
            if pending and pending.pop() == "delete":
                self.delete("x")
            else:
                retriever.add_documents([changed])
            return super().get(id)

    acme, pending = {"tenant": "acme"}, [change]
    other = Document("One valve among many other things.", id="y", metadata=acme)
    changed = Document(LONG, id="x", metadata={"tenant": "bolt"})
    if change == "rewrite":
        changed = Document(LONG.replace("valve", "lever"), id="x", metadata=acme)
    retriever = LangChainRetriever(retriever=Raced(model=None), k=1, filter=acme)
    retriever.add_documents([Document(LONG, id="x", metadata=acme), other])
    assert retriever.invoke("valve") == [other]
    assert not pending


@pytest.mark.parametrize(
    ("filter", "expected"),
    [
        ({}, "abcd"),
        ({"tenant": ["bolt", "other"]}, "c"),
        ({"tenant": []}, ""),
        ({"tenant": {"$neq": "acme"}}, "cd"),
        ({"$or": [{"year": {"$lt": 2024}}, {"$not": {"tenant": {"$neq": "bolt"}}}]}, "ac"),
        ({"tenant": {"$in": ["acme"]}, "year": {"$nin": [2023]}}, "b"),
    ],
)
def test_filters_in_the_syntax_of_langchains_faiss_store(store, filter, expected):
    assert ids(store.similarity_search("reset", filter=filter)) == expected


@pytest.mark.parametrize("filter", [lambda _: True, "tenant = 1", [], {"tenant": {"$like": "a"}}])
def test_other_filters_are_refused(store, filter):
    with pytest.raises(InputError):
        store.as_retriever().invoke("reset", filter=filter)


async def test_a_call_narrows_a_fixed_filter(store):
    fixed = {"filter": {"tenant": "acme"}}
    for retriever in (
        LangChainRetriever(retriever=store.retriever, **fixed),
        LangChainRetriever(retriever=store.retriever, search_kwargs=fixed),
        store.as_retriever(search_kwargs=fixed),
        store.as_retriever(search_kwargs=fixed, search_type="mmr"),
    ):
        for filter, expected in [(None, "ab"), ({"year": 2024}, "b"), ({"tenant": "bolt"}, "")]:
            assert ids(retriever.invoke("reset", filter=filter)) == expected
            assert ids(await retriever.ainvoke("reset", filter=filter)) == expected


def test_the_filter_can_be_a_configurable_field(store):
    retriever = LangChainRetriever(retriever=store.retriever)
    configurable = retriever.configurable_fields(filter=ConfigurableField(id="filter"))
    config = {"configurable": {"filter": {"tenant": "bolt"}}}
    assert configurable.batch(["reset", "vault"], config) == [[NOTES[2]]] * 2


def test_a_chunk_edited_through_the_retriever_still_reads(store):
    store.add_texts("valve", [{"span": (1, 2), "pair": (3, 4)}], ids=["v"])
    stored = store.retriever.get("v")
    del stored.metadata["span"]
    stored.metadata["pair"] = "text"
    store.retriever.add({"id": "v", "text": LONG, "metadata": stored.metadata})
    assert store.similarity_search("valve", 1) == [
        Document(LONG, id="v", metadata={"pair": "text"})
    ]


def test_a_misplaced_filter_is_an_error(store):
    with pytest.raises(ValidationError, match="filters"):
        LangChainRetriever(retriever=store.retriever, filters={"tenant": "acme"})
    with pytest.raises(ValidationError, match="filter"):
        store.as_retriever(filter={"tenant": "acme"})
    with pytest.raises(InputError, match="filters"):
        store.similarity_search("reset", filters={"tenant": "acme"})


def test_an_index_tells_embeddings_apart(tmp_path):
    class Hosted(DeterministicFakeEmbedding):
        model: str

    LangChainVectorStore.from_documents(NOTES, Hosted(model="one", size=8), path=tmp_path)
    again = LangChainVectorStore(Hosted(model="one", size=8), tmp_path)
    assert again.similarity_search("vault", k=1) == [NOTES[2]]
    with pytest.raises(ModelError, match=r"model=one.*model=two"):
        LangChainVectorStore(Hosted(model="two", size=8), tmp_path)


def test_embeddings_without_a_model_name_need_one_on_disk(tmp_path):
    with pytest.raises(InputError, match="name="):
        LangChainVectorStore(WordEmbeddings(), tmp_path / "kb")
    assert not list(tmp_path.iterdir())
    store = LangChainVectorStore(LangChainEncoder(WordEmbeddings(), "words-v2"), tmp_path / "kb")
    assert store.retriever.info()["model"] == "words-v2"


async def test_relevance_is_a_cosine(store):
    query, text = WordEncoder().encode_queries(["the vault.", "Reset the vault."])
    cosine = query @ text / np.linalg.norm(query) / np.linalg.norm(text)
    expected = [(NOTES[2], pytest.approx(cosine, abs=1e-5))]
    options = {"query": "the vault.", "score_threshold": float(cosine) - 0.01}
    assert store.similarity_search_with_relevance_scores(**options) == expected
    assert await store.asimilarity_search_with_relevance_scores(**options) == expected


def test_a_vector_is_taken_only_from_the_stores_own_embeddings(store):
    vector = store.embeddings.embed_query("Reset the vault.")
    assert store.similarity_search_by_vector(vector, k=1) == [NOTES[2]]
    with pytest.raises(InputError, match="which model"):
        LangChainVectorStore(retriever=store.retriever).similarity_search_by_vector(vector)


def test_delete_needs_ids_or_a_filter(store):
    for arguments in ({}, {"filter": {}}, {"filter": None}):
        with pytest.raises(InputError):
            store.delete(**arguments)
    store.delete(filter={"tenant": ["acme"]})
    assert ids(store.get_by_ids(list("abcd"))) == "cd"


def test_texts_without_ids_are_not_added_twice():
    retriever = LangChainRetriever.from_texts(["x", "x"], metadatas=[{"n": 1}, {}], model=None)
    [id] = retriever.add_documents([Document("x", metadata={"n": np.int64(1)})])
    assert len(retriever.retriever) == 2
    assert retriever.invoke("x", filter={"n": 1}) == [Document("x", id=id, metadata={"n": 1})]


@pytest.mark.parametrize(
    "arguments",
    [
        {"ids": ["1"]},
        {"ids": ["1", "1"]},
        {"metadata": [{}, {}]},
        {"metadatas": [{}, {"_chunk": 1}]},
    ],
)
def test_a_bad_batch_adds_nothing(store, arguments):
    with pytest.raises(InputError):
        store.add_texts(["x", "y"], **arguments)
    assert len(store.retriever) == len(NOTES)


async def test_the_async_constructors():
    store = await LangChainVectorStore.afrom_documents(NOTES[:2], WordEmbeddings())
    assert await store.aadd_texts(["Reset it."], [{"n": 1}], ids=["z"]) == ["z"]
    assert ids(await store.asimilarity_search("reset")) == "abz"


def test_only_a_retriever_is_accepted():
    with pytest.raises(ValidationError, match="retriever"):
        LangChainRetriever(retriever="kb")
    with pytest.raises(InputError, match="HybridRetriever"):
        LangChainVectorStore(retriever="kb")


def test_langchains_indexing_api():
    store, records = LangChainVectorStore(model=None), InMemoryRecordManager("notes")
    index(NOTES, records, store, key_encoder="sha256")
    result = index(NOTES[:1], records, store, cleanup="full", key_encoder="sha256")
    assert (result["num_deleted"], len(store.retriever)) == (3, 1)


def test_a_scope_reads_and_never_writes(store):
    scope = store.retriever.scoped({"tenant": "acme"})
    inside, retriever = LangChainVectorStore(retriever=scope), LangChainRetriever(retriever=scope)
    assert ids(inside.get_by_ids(list("abcd"))) == ids(inside.similarity_search("reset")) == "ab"
    assert ids(retriever.invoke("reset", filter={"year": 2024})) == "b"
    for write in (inside.add_texts, inside.delete, retriever.add_texts):
        with pytest.raises(InputError, match="read-only"):
            write(["a"])


def test_stored_vectors_are_kept_if_they_are_the_models_own():
    texts, encoder = [f"note {n}" for n in range(20)], WordEncoder()
    pairs = list(zip(texts, encoder.encode_queries(texts), strict=True))
    metadatas = [{"source": Path("notes", text)} for text in texts]
    store = LangChainVectorStore.from_embeddings(pairs, None, metadatas, texts, model=encoder)
    assert len(encoder.documents) == 3
    assert store.similarity_search("note 7", 1, mode="dense")[0].id == "note 7"
    [found] = store.similarity_search("note", filter=metadatas[3])
    assert found.metadata == {"source": "notes/note 3"}
    for other in (WordEncoder("other"), WordEncoder(dimension=8)):
        with pytest.raises(InputError, match="not from this index's model"):
            store.add_embeddings([("new", other.encode_queries(["new"])[0])])
    with pytest.raises(InputError, match="not from this index's model"):
        LangChainRetriever.from_embeddings(pairs)  # no model is named
    assert (store.add_embeddings([]), len(store.retriever)) == ([], 20)


def test_score_threshold_means_what_it_does_to_the_faiss_store(store):
    query, *vectors = WordEncoder().encode_queries(["vault.", *(n.page_content for n in NOTES)])
    query, vectors = query / np.linalg.norm(query), [v / np.linalg.norm(v) for v in vectors]
    products = LangChainVectorStore(
        retriever=store.retriever, distance_strategy="MAX_INNER_PRODUCT"
    )
    for bound in vectors:
        near = ids(n for n, v in zip(NOTES, vectors, strict=True) if query @ v >= query @ bound)
        options = {"fetch_k": 1, "score_threshold": np.sum((query - bound) ** 2) + 1e-4}
        assert ids(store.as_retriever(search_kwargs=options).invoke("vault.")) == near
        floor = query @ bound - 1e-4
        assert ids(products.similarity_search("vault.", score_threshold=floor)) == near


def test_a_correction_reaches_the_prompt(store):
    for search in (LangChainRetriever(retriever=store.retriever).invoke, store.similarity_search):
        found = search("pasword")
        assert found[0].page_content.startswith("Reset the password.\n\nNote: ")
        assert '"pasword" to mean "password"' in found[0].page_content
        assert all(each.metadata["corrections"] == {"pasword": "password"} for each in found)
        assert search("password")[0] == NOTES[1]
        assert search("pasword", mode="sparse") == []
        assert search("pasword", mode="sparse", typos=True)[0].id == "b"


@pytest.mark.parametrize("filter", [{"title": {"$ne": "Pay"}}, {"title": "Pay"}, {"page": 1}])
def test_a_filter_on_a_key_that_only_passages_get_is_an_error(store, filter):
    store.similarity_search("salaries", filter=filter)  # chunks get no such keys
    store.retriever.add({"text": "Salaries rose.", "title": "Pay"})
    with pytest.raises(InputError, match="after the search"):
        store.similarity_search("salaries", filter=filter)
