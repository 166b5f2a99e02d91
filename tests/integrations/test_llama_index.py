from datetime import date

import pytest
from conftest import WordEncoder
from hypothesis import given, settings
from hypothesis import strategies as st
from llama_index.core import Document, QueryBundle
from llama_index.core.llms import MockLLM
from llama_index.core.node_parser import SentenceSplitter
from llama_index.core.query_engine import RetrieverQueryEngine
from llama_index.core.schema import ImageNode, IndexNode, MediaResource, Node, TextNode
from llama_index.core.vector_stores import MetadataFilter, MetadataFilters
from llama_index.core.vector_stores.utils import build_metadata_filter_fn

from hybrid_retriever import HybridRetriever
from hybrid_retriever.errors import InputError
from hybrid_retriever.integrations.llama_index import LlamaIndexRetriever

LONG = "\n\n".join(f"Step {n}: " + "turn the valve slowly. " * 30 for n in range(20))
VALUES = {
    "number": [None, 0, 1, 2, 2.5, True, False],
    "word": [None, "", "a", "ab", "b", "2024-01-01", "2024-01-01T09:00"],
    "tags": [None, [], ["a"], ["a", "b"], [""], [None], [1]],
    "mixed": [None, "a", ["a"], 1, {"a": 1}, {}, date(2024, 5, 5)],
}
METADATA = [{}, *({key: value} for key, values in VALUES.items() for value in values)]
METADATA += [dict(zip(VALUES, row, strict=False)) for row in zip(*VALUES.values(), strict=False)]


def where(key, operator, value):
    return MetadataFilters(filters=[MetadataFilter(key=key, operator=operator, value=value)])


def comparisons(keys, operators, values):
    choices = map(st.sampled_from, (keys, operators, values))
    return st.builds(lambda *test: where(*test).filters[0], *choices)


def groups(members):
    conditions = st.sampled_from(["and", "or", "not", None])
    return st.builds(MetadataFilters, filters=st.lists(members, max_size=3), condition=conditions)


LISTS = [[], ["a"], ["a", "b"], [1, 2], [""]]
FILTERS = st.recursive(
    comparisons([*VALUES], ["==", "!=", "is_empty"], [None, 0, 1, 2.5, "", "a", "2024-01-01"])
    | comparisons([*VALUES], ["in", "nin"], LISTS)
    | comparisons(["number"], ["<", "<=", ">", ">="], [0, 1, 2.5])
    | comparisons(["word"], ["<", "<=", ">", ">="], ["", "a", "2024-01-01"])
    | comparisons(["tags"], ["any", "all"], LISTS)
    | comparisons(["tags"], ["contains"], ["a", "", 1]),
    groups,
    max_leaves=4,
)


def passes(filter, metadata):
    """LlamaIndex's own evaluator. It takes no nested groups, so each becomes a plain test."""
    if isinstance(filter, MetadataFilter):
        return build_metadata_filter_fn(lambda _: metadata, MetadataFilters(filters=[filter]))("")
    results = {str(n): int(passes(each, metadata)) for n, each in enumerate(filter.filters)}
    tests = [MetadataFilter(key=key, value=1) for key in results]
    flat = MetadataFilters(filters=tests, condition=filter.condition)
    return build_metadata_filter_fn(lambda _: results, flat)("")


@pytest.fixture(scope="module")
def varied():
    nodes = [TextNode(id_=str(n), text="note", metadata=each) for n, each in enumerate(METADATA)]
    return LlamaIndexRetriever.from_nodes(nodes, model=None, similarity_top_k=100)


def found(retriever, query="note"):
    return {hit.node_id for hit in retriever.retrieve(query)}


@settings(max_examples=300)
@given(FILTERS)
def test_filters_agree_with_llama_index(varied, filter):
    expected = {str(n) for n, each in enumerate(METADATA) if passes(filter, each)}
    assert found(LlamaIndexRetriever(varied.retriever, 100, filter)) == expected


@pytest.mark.parametrize(
    "filters",
    [
        where("word", "text_match", "a"),
        where("word", "text_match_insensitive", "a"),
        where("word", "contains", "a"),
        where("word", "any", ["a"]),
        where("word", "in", "abc"),
        where("tags", "==", ["a"]),
        where("number", ">", None),
        where("tags", "contains", None),
        where("$and", "==", 1),
        {"word": "a"},
    ],
)
def test_what_cannot_be_translated_is_an_error(varied, filters):
    with pytest.raises(InputError):
        found(LlamaIndexRetriever(varied.retriever, filters=filters))


def test_both_kinds_of_filter_hold(varied):
    own = {"filter": {"word": "a"}}
    both = LlamaIndexRetriever(varied.retriever, 100, where("number", "==", 1), own)
    assert [hit.metadata["tags"] for hit in both.retrieve("note")] == [["a"]]


async def test_a_query_engine_with_a_real_model(minilm):
    hidden = {"metadata": {"owner": "secret"}, "excluded_llm_metadata_keys": ["owner"]}
    documents = [Document(text="Invoices go out monthly.", **hidden), Document(text="Reset it.")]
    nodes = SentenceSplitter(tokenizer=str.split)(documents)
    retriever = LlamaIndexRetriever.from_nodes(nodes, model=minilm, similarity_top_k=1)
    engine = RetrieverQueryEngine.from_args(retriever, llm=MockLLM())  # answers with its prompt
    for response in engine.query("When am I billed?"), await engine.aquery("When am I billed?"):
        assert "Invoices go out monthly." in str(response)
        assert "secret" not in str(response)
        assert [source.node for source in response.source_nodes] == nodes[:1]


def test_nodes_come_back_whole_after_reopening(tmp_path):
    metadata = {"on": date(2024, 1, 2), "span": (1, 2), "extra_info": "x"}
    manual = Document(text=LONG, id_="manual", metadata=metadata, excluded_llm_metadata_keys=["on"])
    nodes = [
        *SentenceSplitter(chunk_size=900, tokenizer=str.split)([manual]),
        manual,
        Node(text_resource=MediaResource(text="valve")),
        TextNode(text="valve", text_template="{content}!", metadata_separator="; "),
        IndexNode(text="valve", index_id="elsewhere"),
        ImageNode(text="valve", image_path="valve.png"),
    ]
    LlamaIndexRetriever.from_nodes(nodes, path=tmp_path, model=None).retriever.close()
    hits = LlamaIndexRetriever(HybridRetriever(tmp_path), 100).retrieve("valve")
    assert {hit.node_id: hit.node for hit in hits} == {node.node_id: node for node in nodes}
    assert nodes[1].prev_node and nodes[1].ref_doc_id == "manual"


def test_only_metadata_that_llama_index_embeds_is_searched():
    metadata = {"topic": "plumbing", "owner": "secret"}
    node = TextNode(id_="n", text="x", metadata=metadata, excluded_embed_metadata_keys=["owner"])
    encoder = WordEncoder()
    retriever = LlamaIndexRetriever.from_nodes(
        [node], model=encoder, search_kwargs={"mode": "sparse"}
    )
    assert encoder.documents == ["topic: plumbing\nx"]
    assert (found(retriever, "plumbing"), found(retriever, "secret")) == ({"n"}, set())


async def test_filter_and_delete_by_source_document():
    documents = [Document(text=LONG, id_="one"), Document(text="valve", id_="two")]
    retriever = LlamaIndexRetriever(HybridRetriever(model=None), 100)
    await retriever.ainsert_nodes(SentenceSplitter(tokenizer=str.split)(documents))
    for key in ("ref_doc_id", "doc_id"):
        retriever.filters = where(key, "!=", "one")
        assert [hit.node.ref_doc_id for hit in retriever.retrieve("valve")] == ["two"]
    assert await retriever.adelete_ref_doc("one") > 1
    assert len(retriever.retriever) == 1


def test_an_id_that_is_a_day_deletes_no_id_that_is_a_time():
    documents = [Document(text="valve", id_=id) for id in ("2025-04-01", "2025-04-01T09:00")]
    retriever = LlamaIndexRetriever(HybridRetriever(model=None))
    retriever.insert_nodes(SentenceSplitter(tokenizer=str.split)(documents))
    assert retriever.delete_ref_doc("2025-04-01") == len(retriever.retriever) == 1


def test_passages_of_one_file_are_distinct_nodes():
    core = HybridRetriever(model=None)
    core.add({"id": "manual", "text": LONG})
    nodes = [hit.node for hit in LlamaIndexRetriever(core, 5).retrieve("valve")]
    assert len(nodes) == 5
    for node in nodes:
        assert node.ref_doc_id == "manual"
        assert node.text == LONG[node.start_char_idx : node.end_char_idx] != LONG


def test_another_models_embeddings_never_reach_the_index():
    foreign = WordEncoder().encode_queries(["rug"])[0].tolist()
    nodes = [TextNode(id_="desk", text="desk", embedding=foreign), TextNode(id_="z", text="a rug")]
    options = {"model": WordEncoder(), "similarity_top_k": 1, "search_kwargs": {"mode": "dense"}}
    with pytest.warns(UserWarning, match="left out"):
        retriever = LlamaIndexRetriever.from_nodes(nodes, **options)
    assert found(retriever, "rug") == {"z"}
    assert found(retriever, QueryBundle("desk", embedding=foreign)) == {"desk"}


def test_a_rewritten_query_is_searched_too():
    nodes = [TextNode(id_=word, text=word) for word in ("desk", "rug", "cup")]
    retriever = LlamaIndexRetriever.from_nodes(nodes, model=None, similarity_top_k=3)
    assert found(retriever, QueryBundle("desk", custom_embedding_strs=["rug"])) == {"desk", "rug"}


def test_nodes_keep_the_models_own_embeddings_and_a_scope_only_reads():
    encoder = WordEncoder()
    nodes = [TextNode(id_=f"n{n}", text=f"note {n}", metadata={"odd": n % 2}) for n in range(8)]
    for node in nodes[1:]:
        node.embedding = encoder.encode_queries([node.get_content("embed")])[0].tolist()
    index = LlamaIndexRetriever.from_nodes(nodes, model=encoder).retriever
    assert [index.get(node.id_).embedding for node in nodes] == [node.embedding for node in nodes]
    assert len(encoder.documents) == 3 + 1
    scoped = LlamaIndexRetriever(index.scoped({"odd": 1}), similarity_top_k=8)
    assert found(scoped, "note") == {"n1", "n3", "n5", "n7"}
    with pytest.raises(InputError, match="read-only"):
        scoped.insert_nodes(nodes)


def test_a_correction_reaches_the_language_model():
    nodes = [TextNode(text="Prednisolone is taken with food.")]
    retriever = LlamaIndexRetriever.from_nodes(nodes, model=WordEncoder())
    echoed = RetrieverQueryEngine.from_args(retriever, llm=MockLLM()).query("prednisone")
    assert '"prednisone" to mean "prednisolone"' in str(echoed)


def test_a_filter_cannot_pretend_to_hide_a_passage_by_its_ref_doc_id():
    index = HybridRetriever(model=None)
    index.add({"id": "pay", "text": "Salaries rose."})
    with pytest.raises(InputError, match="'ref_doc_id'"):
        LlamaIndexRetriever(index, filters=where("ref_doc_id", "!=", "pay")).retrieve("salaries")
