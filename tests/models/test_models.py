import os
import subprocess
import sys

import numpy as np
import pytest
from conftest import MINILM, WordEncoder
from sentence_transformers import SentenceTransformer

from hybrid_retriever import HybridRetriever, HybridRetrieverError
from hybrid_retriever.models.session import ThreadChoice
from hybrid_retriever.models.transformer import TransformerEncoder
from hybrid_retriever.settings import DEFAULT_MODEL

TEXTS = [
    "How do tides work?",
    "The kiln must cool overnight before the glaze can be inspected for cracks.",
    "SELECT name FROM users WHERE id = 7; -- 图书馆",
    "Bees carry pollen between flowers, and so fruit sets. " * 20,
]


@pytest.fixture(scope="module")
def original():
    return SentenceTransformer(MINILM, device="cpu")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HYBRID_RETRIEVER_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def one_layer(folder=None, prompts=None):
    """MiniLM cut to one layer: a different real model of the same dimension, quick to compile."""
    model = SentenceTransformer(
        MINILM, device="cpu", prompts=prompts, config_kwargs={"num_hidden_layers": 1}
    )
    if folder:
        model.save(str(folder))
    return model


def least_cosine(found, expected):
    lengths = np.linalg.norm(found, axis=1) * np.linalg.norm(expected, axis=1)
    return ((found * expected).sum(axis=1) / lengths).min()


def python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def test_the_compiled_model_gives_the_original_vectors(minilm, original):
    assert minilm.runtime == "ONNX Runtime, int8"
    assert least_cosine(minilm.encode_documents(TEXTS), original.encode(TEXTS)) > 0.99


def test_the_default_model_compiles_and_reads_only_english():
    encoder = TransformerEncoder(DEFAULT_MODEL)
    expected = SentenceTransformer(DEFAULT_MODEL, device="cpu").float().encode(TEXTS)
    assert encoder.runtime == "ONNX Runtime, int8"
    assert least_cosine(encoder.encode_documents(TEXTS), expected) > 0.99
    assert (encoder.max_tokens, encoder.languages) == (510, ["english"])
    assert encoder.without_layout(["| Tax |\n\n| Loss |"], "document") == ["Tax Loss"]


def test_a_vector_does_not_depend_on_its_batch_or_on_threads(minilm):
    together = minilm.encode_documents(TEXTS)
    for _ in range(3):  # enough lone calls to reach the threaded session
        alone = np.vstack([minilm.encode_documents([text]) for text in TEXTS])
        np.testing.assert_allclose(alone, together, atol=1e-6)


def test_a_lone_text_gets_several_threads_only_while_they_are_quicker():
    choice = ThreadChoice()

    def share_threaded(seconds_threaded, calls=1000):
        chosen = []
        for tokens in np.random.default_rng(0).integers(5, 50, calls):
            chosen.append(choice.is_threaded)
            choice.record(tokens * (seconds_threaded if choice.is_threaded else 1), tokens)
        return np.mean(chosen)

    assert share_threaded(0.7, calls=5) == 0
    assert share_threaded(0.7) > 0.95
    assert share_threaded(2) < 0.05  # the machine has become busy
    assert share_threaded(0.7) > 0.7


@pytest.mark.parametrize(
    ("text", "read"),
    [
        ("|  | 2016 |\n| --- | --- |\n| Tax | (20) |\n| Loss |  |", "2016\n-\nTax (20)\nLoss"),
        ("def f(x):\n\n        return x == 1_000", "def f(x):\nreturn x == 1_000"),
        ("Tides . . . . . 4\nKilns........9\n=======", "Tides . 4\nKilns.9\n="),
        ("C++ and __init__, 1000 www 图图图", "C++ and __init__, 1000 www 图图图"),
        (" | ", " | "),
    ],
)
def test_a_local_model_reads_no_layout_and_a_users_encoder_reads_all(minilm, encoder, text, read):
    assert minilm.without_layout([text], "document") == [read]
    ours, theirs = HybridRetriever(model=minilm), HybridRetriever(model=encoder)
    for retriever in (ours, theirs):
        retriever.add(text)
    [hit] = ours.search(read, mode="dense", min_similarity=0.9999)
    assert hit.text.strip() == text.strip()
    assert encoder.documents == [text.strip()]


def test_vectors_that_other_code_made_with_the_layout_are_known_as_the_models(minilm, original):
    table = "| Tax | 1 |\n" + "| --- |  |  | ---- |\n" * 20
    assert least_cosine(minilm.encode_documents([table]), original.encode([table])) < 0.95
    assert HybridRetriever(model=minilm).would_embed_as([table], original.encode([table]))


def test_e5_sees_its_prompts_once(tmp_path, cache):
    model = one_layer(tmp_path / "e5-small-v2")
    encoder = TransformerEncoder(str(tmp_path / "e5-small-v2"))
    queries = encoder.encode_queries(["tides", "query: tides"])
    assert least_cosine(queries, model.encode(["query: tides"] * 2)) > 0.99
    assert (
        least_cosine(encoder.encode_documents(["tides"]), model.encode(["passage: tides"])) > 0.99
    )
    assert least_cosine(queries, model.encode(["query: query: tides", "tides"])) < 0.95


def test_a_model_that_cannot_be_compiled_runs_as_it_is(cache):
    model = one_layer(prompts={"query": "find: ", "document": "text: "})
    model.set_pooling_include_prompt(False)  # a graph of token ids cannot know a prompt's length
    encoder = TransformerEncoder(model)
    assert encoder.runtime == "sentence-transformers on cpu"
    np.testing.assert_allclose(encoder.encode_queries(TEXTS), model.encode_query(TEXTS), atol=1e-5)
    retriever = HybridRetriever(model=model)
    retriever.add(TEXTS)
    assert retriever.search("pollen of flowers", mode="dense")[0].text.startswith("Bees")
    assert retriever.info()["runtime"] == "sentence-transformers on cpu"


def test_two_processes_compile_at_once_in_silence_and_without_torch(tmp_path, cache):
    one_layer(tmp_path / "model")
    code = """if True:
        import sys
        from hybrid_retriever import HybridRetriever
        retriever = HybridRetriever(sys.argv[1], model=sys.argv[2])
        retriever.add(["tides and the moon", "a kiln"])
        print(retriever.search("moon", mode="dense")[0].text, "torch" in sys.modules)
    """
    arguments = code, tmp_path / "kb", tmp_path / "model"
    first = sorted(process.communicate()[0] for process in [python(*arguments), python(*arguments)])
    assert first == ["tides and the moon False\n"] * 2

    [graph] = cache.glob("*/model.onnx")
    os.truncate(graph, 1000)
    assert TransformerEncoder(str(tmp_path / "model")).runtime.startswith("ONNX")


def test_another_model_of_the_same_dimension_is_refused_by_both_names(tmp_path, cache, minilm):
    one_layer(tmp_path / "other")
    HybridRetriever(tmp_path / "kb", model=minilm).add(TEXTS[:2])
    with pytest.raises(HybridRetrieverError, match=r"all-MiniLM-L6-v2.*other"):
        HybridRetriever(tmp_path / "kb", model=tmp_path / "other")


def test_the_same_model_opens_under_any_name(tmp_path, original):
    HybridRetriever(tmp_path, model=original).add(TEXTS[:2])
    for options in ({}, {"model": MINILM}):
        assert HybridRetriever(tmp_path, **options).search("sea level")[0].text == TEXTS[0]


def test_changed_weights_under_the_same_name_are_refused(tmp_path, cache, original):
    one_layer(tmp_path / "model")
    HybridRetriever(tmp_path / "kb", model=tmp_path / "model").add(TEXTS[:2])
    changed = one_layer()
    changed[0].auto_model.embeddings.word_embeddings.weight.data.neg_()
    changed.save(str(tmp_path / "model"))
    with pytest.raises(HybridRetrieverError, match="has changed"):
        HybridRetriever(tmp_path / "kb").search("tides")


def test_a_users_encoder_is_asked_for_by_name(tmp_path):
    HybridRetriever(tmp_path, model=WordEncoder("api-v1")).add("pear jam")
    assert HybridRetriever(tmp_path).search("jam", mode="sparse")
    with pytest.raises(HybridRetrieverError, match="api-v1"):
        HybridRetriever(tmp_path).search("jam")
    with pytest.raises(HybridRetrieverError, match=r"api-v1.*api-v2"):
        HybridRetriever(tmp_path, model=WordEncoder("api-v2"))


def test_an_encoders_languages_are_checked():
    encoder = WordEncoder()
    encoder.languages = ["English"]
    with pytest.raises(HybridRetrieverError, match="did you mean 'english'"):
        HybridRetriever(model=encoder).add("text")


def test_a_folder_that_is_no_model_is_named(tmp_path, cache):
    (tmp_path / "empty").mkdir()
    with pytest.raises(HybridRetrieverError, match=r"cannot load the model.*empty"):
        HybridRetriever(model=tmp_path / "empty").add("text")


def test_the_dense_leg_reads_the_last_line_of_a_long_note(minilm):
    minutes = "The committee reviewed the budget and approved the minutes. " * 100
    retriever = HybridRetriever(model=minilm)
    retriever.add(
        [{"id": "long", "text": minutes + "\nThe spare key is under the flowerpot."}, *TEXTS]
    )
    hit = retriever.search("where is the spare key hidden?", mode="dense")[0]
    assert hit.id == "long"
    assert hit.text.endswith("flowerpot.")
