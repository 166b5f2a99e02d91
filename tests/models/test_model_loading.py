"""Whatever way a model arrives, it gives its own vectors or is refused. The models are tiny."""

import copy
import json
import logging
import multiprocessing
import os
import pickle
import re
import shutil
import socket
import string
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from conftest import MINILM, WordEncoder
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

from hybrid_retriever import HybridRetriever, cli
from hybrid_retriever.errors import InputError, ModelError
from hybrid_retriever.models import loading, local
from hybrid_retriever.models.base import distance
from hybrid_retriever.models.compiler import pipeline as compiler
from hybrid_retriever.models.encoders import Embedder, recipe_fields
from hybrid_retriever.models.transformer import TransformerEncoder
from hybrid_retriever.settings import DEFAULT_MODEL, Recipe, Space
from hybrid_retriever.store.migration import upgraded_settings

TEXTS = ["tides and the moon", "a kiln must cool", "bees carry pollen", "rye bread"]
QUERY = "what moves the sea, and why does it rise twice a day along most of the coast?"
COMMIT = "a" * 40


def save_bert(folder, kind=transformers.BertModel, **config):
    letters = string.ascii_lowercase + string.digits + string.punctuation
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{c}" for c in letters)]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    torch.manual_seed(0)
    size = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config |= {"num_hidden_layers": 1, "initializer_range": 0.2, "vocab_size": len(tokens)}
    kind(transformers.BertConfig(**size, **config)).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """The folder of a model that reads its first token, with a window of 100."""
    folder = tmp_path_factory.mktemp("models")
    body = Transformer(save_bert(folder / "bert"), max_seq_length=100)
    SentenceTransformer(modules=[body, Pooling(32, "cls")], device="cpu").save(str(folder / "tiny"))
    return str(folder / "tiny")


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HYBRID_RETRIEVER_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    """The hub's cache, holding the tiny model as "acme/tiny". Any traffic fails the test."""
    monkeypatch.setenv("SENTENCE_TRANSFORMERS_HOME", str(tmp_path / "hub"))
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("traffic"))
    repository = tmp_path / "hub" / "models--acme--tiny"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(COMMIT)
    return shutil.copytree(tiny, repository / "snapshots" / COMMIT)


def loaded(folder, **options):
    return SentenceTransformer(folder, device="cpu", **options)


def built(path=None, **options):
    retriever = HybridRetriever(path, **options)
    retriever.add(TEXTS)
    return retriever


def hits(retriever):
    return [(hit.text, hit.legs["dense"].score) for hit in retriever.search(QUERY, mode="dense")]


def test_a_model_that_is_whole_on_disk_causes_no_traffic(hub, tiny):
    assert loading.load("SentenceTransformer", "acme/tiny").max_seq_length == 100
    (hub / "config_sentence_transformers.json").unlink()  # older models have none
    pooling = {"word_embedding_dimension": 32, "pooling_mode_cls_token": True}
    (hub / "1_Pooling/config.json").write_text(json.dumps(pooling))
    encoder = TransformerEncoder("acme/tiny")
    assert encoder.max_tokens == 98
    assert distance(encoder.encode_documents([QUERY])[0], loaded(tiny).encode(QUERY)) < 0.015


@pytest.mark.parametrize(
    "file",
    [
        "modules.json",
        "config_sentence_transformers.json",
        "sentence_bert_config.json",
        "1_Pooling/config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "model.safetensors",
    ],
)
def test_half_a_model_is_refused_offline(hub, file, monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    (hub / file).unlink()
    with pytest.raises(ModelError, match=r"acme/tiny.*needs the network"):
        TransformerEncoder("acme/tiny")
    assert not list(tmp_path.glob("cache/*/facts.json"))


def test_a_model_that_the_hub_said_has_no_modules_loads_without_traffic(hub):
    (hub / "modules.json").unlink()
    absent = hub.parents[1] / ".no_exist" / COMMIT
    absent.mkdir(parents=True)
    (absent / "modules.json").touch()
    assert loading.load("SentenceTransformer", "acme/tiny")[1].pooling_mode == "mean"


def test_the_rest_of_half_a_model_is_downloaded(minilm, tmp_path, monkeypatch):
    config = Path(huggingface_hub.try_to_load_from_cache(MINILM, "config.json"))
    source = config.parents[2]
    repository = tmp_path / "hub" / source.name
    shutil.copytree(source / "refs", repository / "refs")
    snapshot = repository / "snapshots" / config.parent.name
    snapshot.mkdir(parents=True)
    for file in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        shutil.copy(config.with_name(file), snapshot)
    monkeypatch.setenv("SENTENCE_TRANSFORMERS_HOME", str(tmp_path / "hub"))
    model = loading.load("SentenceTransformer", MINILM)
    assert (model.max_seq_length, type(model[2])) == (256, Normalize)


def test_what_a_loaded_model_was_set_to_comes_back_by_path_and_in_a_worker(tiny, tmp_path):
    model = loaded(tiny, prompts={"query": "find: ", "document": "text: "}, truncate_dim=8)
    model.max_seq_length = 40
    plain = built(model=tiny)  # compiled first, and not to be mistaken for the other
    retriever = built(tmp_path / "kb", model=model)
    assert (plain.info()["dimension"], retriever.info()["dimension"]) == (32, 8)
    expected = hits(retriever)
    for text, cosine in expected:
        own = 1 - distance(model.encode_query(QUERY), model.encode_document(text))
        assert cosine == pytest.approx(own, abs=0.05)
    assert hits(pickle.loads(pickle.dumps(retriever))) == expected
    for options in ({}, {"model": tiny}, {"model": model}, {"model": TransformerEncoder(tiny)}):
        assert hits(HybridRetriever(tmp_path / "kb", **options)) == expected


def test_a_model_given_by_name_takes_prompts(tiny, tmp_path, capsys):
    prompts = {"query": "find: ", "document": "text: "}
    expected = hits(built(model=loaded(tiny, prompts=prompts)))
    retriever = built(tmp_path / "kb", model=tiny, query_prompt="find: ")
    assert hits(retriever) != expected
    assert not cli.run(["reindex", "-i", str(tmp_path / "kb"), "--document-prompt", "text: "])
    assert hits(retriever) == hits(HybridRetriever(tmp_path / "kb")) == expected
    assert not cli.run(["info", "-i", str(tmp_path / "kb")])
    assert re.search("query prompt +'find: '", capsys.readouterr().out)
    retriever.reindex(model=WordEncoder())
    assert retriever.info()["query_prompt"] is None


@pytest.mark.parametrize(
    "options", [{"model": None, "query_prompt": "q: "}, {"query_prompt": ["q: "]}]
)
def test_a_prompt_that_cannot_be_used_is_refused(options):
    with pytest.raises(InputError, match="query_prompt"):
        HybridRetriever(**options)


@pytest.mark.parametrize(
    ("prompts", "default", "expected"),
    [
        ({"query": "query: ", "document": ""}, "query", ("query: ", "")),
        ({"passage": "text: "}, "passage", ("", "text: ")),
        ({"retrieval": "find: "}, "retrieval", ("find: ", "find: ")),
        ({"clustering": "group: "}, None, ("", "")),
    ],
)
def test_each_side_gets_its_own_prompt(tiny, prompts, default, expected):
    settings = recipe_fields(loaded(tiny, prompts=prompts, default_prompt_name=default))
    assert (settings["query_prompt"], settings["document_prompt"]) == expected


def test_a_prompt_that_leaves_no_room_for_the_query_is_refused(tiny):
    with pytest.raises(ModelError, match="reads 100 tokens, and a prompt takes 120"):
        built(model=tiny, query_prompt="q " * 120)


def test_a_changed_query_side_is_noticed(tiny, tmp_path):
    folder = str(shutil.copytree(tiny, tmp_path / "model"))
    built(tmp_path / "by-name", model=folder)
    built(tmp_path / "loaded", model=loaded(folder))
    changed = loaded(folder, prompts={"query": "find: "})
    with pytest.raises(InputError, match="query_prompt='', not 'find: '"):
        HybridRetriever(tmp_path / "loaded", model=changed)
    changed.save(folder)
    with pytest.raises(ModelError, match="its query prompt is 'find: ', not ''"):
        hits(HybridRetriever(tmp_path / "by-name"))


def test_a_model_changed_a_little_in_memory_is_not_replaced_by_its_name(tiny, tmp_path):
    model = loaded(tiny)
    before = model.encode(QUERY)
    model[0].auto_model.encoder.layer[0].output.LayerNorm.bias.data += 0.05
    assert distance(model.encode(QUERY), before) < 0.005
    expected = hits(built(tmp_path / "kb", model=model))
    with pytest.raises(ModelError, match="open it with its own model"):
        hits(HybridRetriever(tmp_path / "kb"))
    assert hits(HybridRetriever(tmp_path / "kb", model=model)) == expected


def test_an_index_without_a_signature_knows_its_model_by_the_probe(tiny):
    def old_space(model):
        space = {"dimension": 32, "probe": Embedder(Recipe(tiny), model).space(32).probe}
        return Space(**upgraded_settings({"space": space})["space"])

    embedder = Embedder(Recipe(tiny))
    assert embedder.embed(["tides"], old_space(tiny), queries=True).shape == (1, 32)
    mean_pooled = SentenceTransformer(modules=[Transformer(tiny), Pooling(32)], device="cpu")
    with pytest.raises(ModelError, match=r"has changed.*call reindex"):
        embedder.embed(["tides"], old_space(mean_pooled), queries=True)


@pytest.mark.parametrize("similarity", ["dot", "euclidean", "manhattan"])
def test_a_model_whose_order_is_not_the_cosines_is_refused(tiny, similarity):
    model = loaded(tiny, similarity_fn_name=similarity)
    with pytest.raises(ModelError, match=f"ranks by '{similarity}'"):
        built(model=model)


def test_the_dot_product_of_unit_vectors_is_accepted(tiny):
    model = loaded(tiny, similarity_fn_name="dot").append(Normalize())
    assert len(hits(built(model=model))) == len(TEXTS)


def test_only_a_reranker_reranks_and_it_does_not_embed(tiny, tmp_path):
    classifier = transformers.BertForSequenceClassification
    reranker = save_bert(tmp_path / "reranker", classifier, num_labels=1)
    labeller = save_bert(tmp_path / "labeller", classifier, num_labels=3)
    retriever = built(model=None)
    for model in (tiny, loaded(tiny), CrossEncoder(tiny), labeller):
        with pytest.raises(ModelError, match="is no reranker"):
            retriever.search("moon", rerank=model)
    trained = CrossEncoder(tiny)
    trained.transformers_model.classifier.bias.data += 0.1
    for model in (reranker, trained):
        assert "rerank" in retriever.search("moon", rerank=model)[0].legs
    with pytest.raises(ModelError, match="is a reranker"):
        built(model=reranker)


def without_weights(folder, part):
    """As if they were another architecture's, with other names."""
    file = Path(folder, "model.safetensors")
    renamed = {name.replace(part, "other"): each for name, each in load_file(file).items()}
    save_file(renamed, file, {"format": "pt"})
    return str(folder)


@pytest.mark.parametrize("part", ["intermediate", "word_embeddings", "query.weight", "e"])
def test_a_model_whose_weights_did_not_load_is_refused(tiny, part, tmp_path):
    folder = without_weights(shutil.copytree(tiny, tmp_path / "model"), part)
    for model in (folder, folder, loaded(folder)):
        with pytest.raises(ModelError, match="would run with random weights"):
            built(model=model)


@pytest.mark.parametrize("part", ["intermediate", "classifier", "pooler"])
def test_a_reranker_whose_weights_did_not_load_is_refused(part, tmp_path):
    save_bert(tmp_path / "model", transformers.BertForSequenceClassification, num_labels=1)
    folder = without_weights(tmp_path / "model", part)
    for model in (folder, CrossEncoder(folder)):
        with pytest.raises(ModelError, match="would run with random weights"):
            built(model=None).search("moon", rerank=model)


def test_an_encoder_needs_no_weights_that_it_does_not_read(tiny, tmp_path):
    folder = without_weights(shutil.copytree(tiny, tmp_path / "model"), "pooler")
    assert hits(built(model=folder)) == hits(built(model=tiny))


def test_a_model_with_its_own_code_is_not_run_as_the_stock_one(tmp_path):
    folder = save_bert(tmp_path / "own", auto_map={"AutoModel": "acme/code--net.AlibiBertModel"})
    for model in (folder, loaded(folder)):
        with pytest.raises(ModelError, match=r"needs its own code \(AlibiBertModel\)"):
            built(model=model)
    adopted = save_bert(tmp_path / "adopted", auto_map={"AutoModel": "net.BertModel"})
    assert len(hits(built(model=adopted))) == len(TEXTS)  # transformers has that class by now


def test_with_an_unwritable_cache_nothing_is_left_or_compiled_twice(tiny, tmp_path, monkeypatch):
    (tmp_path / "cache").touch()
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    first = TransformerEncoder(tiny)
    assert os.listdir(tmp_path / "tmp") == []  # already, so however the process ends
    monkeypatch.setattr(compiler, "export", raising(MemoryError()))
    second = TransformerEncoder(tiny)
    assert first.kind == second.kind == "compiled"
    for _ in range(6):  # enough lone calls to open the threaded session
        np.testing.assert_allclose(second.encode_queries([QUERY]), first.encode_queries([QUERY]))


def test_the_command_leaves_nothing_behind_without_a_cache(tiny, tmp_path):
    (tmp_path / "cache").touch()
    (tmp_path / "tmp").mkdir()
    (tmp_path / "note.txt").write_text(TEXTS[0])
    search = ["search", "moon", tmp_path / "note.txt", "--model", tiny, "--language", "english"]
    environment = os.environ | {"TMPDIR": str(tmp_path / "tmp")}
    environment.pop("TORCHINDUCTOR_CACHE_DIR", None)  # which importing torch has set
    command = [sys.executable, "-m", "hybrid_retriever", *search]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert f"Compiling {tiny}" in done.stderr
    assert TEXTS[0] in done.stdout
    assert os.listdir(tmp_path / "tmp") == []


def test_the_cache_may_be_deleted_under_a_running_model(tiny, tmp_path):
    retriever = built(model=tiny)
    shutil.rmtree(tmp_path / "cache")
    assert len({tuple(hits(retriever)) for _ in range(6)}) == 1


def test_info_names_the_kind_of_model(tiny, monkeypatch):
    models = tiny, "openai:name", WordEncoder(), None
    kinds = [HybridRetriever(model=model).info()["model_kind"] for model in models]
    assert kinds == ["compiled", "hosted", "custom", None]
    monkeypatch.setattr(local, "MOST_PARAMETERS", 1000)
    assert HybridRetriever(model=loaded(tiny)).info()["model_kind"] == "torch"


def raising(error):
    def fail(*arguments, **options):
        raise error

    return fail


@pytest.mark.parametrize(
    ("step", "error"),
    [
        ("export", MemoryError()),
        ("simplify", RuntimeError("DefaultCPUAllocator: can't allocate memory")),
        ("Runner", OSError(28, "No space left on device")),
    ],
)
def test_a_shortage_while_compiling_is_said_and_not_kept(tiny, step, error, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(compiler, step, raising(error))
        for _ in range(2):
            assert TransformerEncoder(tiny).kind == "torch"
    warnings = [r.message for r in caplog.records if r.levelno == logging.WARNING]
    assert sum(type(error).__name__ in each and "tries again" in each for each in warnings) == 2
    assert TransformerEncoder(tiny).kind == "compiled"


def test_another_error_is_kept_once_it_repeats(tiny, monkeypatch, caplog):
    monkeypatch.setattr(compiler, "export", raising(NotImplementedError("aten::odd")))
    for said in ("tries again", "cannot be compiled"):
        assert TransformerEncoder(tiny).kind == "torch"
        assert said in caplog.text
    caplog.clear()
    assert len(TransformerEncoder(tiny).encode_queries(TEXTS)) == len(TEXTS)
    assert "aten::odd" not in caplog.text


def test_a_mac_gets_the_compiled_path(tiny, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert TransformerEncoder(tiny).kind == "compiled"


def test_an_uncompiled_model_stays_off_apples_gpu(tiny, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(local, "MOST_PARAMETERS", 1000)
    assert TransformerEncoder(tiny).runtime == "sentence-transformers on cpu"


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs a GPU that fails")
@pytest.mark.parametrize(("fails", "kind"), [("at once", "compiled"), ("with the model", "torch")])
def test_a_gpu_that_cannot_be_used_gives_way_to_the_cpu(tiny, fails, kind, monkeypatch, caplog):
    if fails == "at once":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    else:
        monkeypatch.setattr(local, "usable_device", lambda: "cuda:0")
    encoder = TransformerEncoder(tiny)
    assert (encoder.kind, len(encoder.encode_queries(TEXTS))) == (kind, len(TEXTS))
    assert caplog.text.count("cannot be used") == 1


@pytest.mark.parametrize("is_loaded", [False, True])
def test_an_uncompiled_model_reads_as_much_as_a_compiled_one(tiny, is_loaded, monkeypatch):
    monkeypatch.setattr(local, "WINDOW", 16)
    text = ["the river town grew around a bridge " + "and sold wool in the north " * 9]
    [expected] = TransformerEncoder(tiny).encode_queries(text)
    monkeypatch.setattr(local, "MOST_PARAMETERS", 1000)
    monkeypatch.setattr(local, "COMPILER_VERSION", 0)
    encoder = TransformerEncoder(model := loaded(tiny) if is_loaded else tiny)
    found, longer = encoder.encode_queries([text[0], text[0] + "zebra " * 40])
    assert encoder.kind == "torch" and not (is_loaded and model.max_seq_length == 16)
    np.testing.assert_allclose(found, longer, atol=1e-5)
    assert found @ expected / np.linalg.norm(found) / np.linalg.norm(expected) > 0.999


def test_compiling_leaves_a_loaded_model_as_it_was(tiny):
    for model in (loaded(tiny), loaded(tiny).half()):
        before = copy.deepcopy(model.state_dict())
        assert TransformerEncoder(model).kind == "compiled"
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_model_that_8_bits_spoil_is_compiled_as_float32(tiny, monkeypatch):
    monkeypatch.setitem(compiler.TOLERANCE, "int8", -1)
    assert TransformerEncoder(tiny).runtime == "ONNX Runtime, float32"


def test_a_model_too_large_to_compile_is_not_copied(tiny, monkeypatch):
    def deepcopy(value, *memo, original=copy.deepcopy):
        if isinstance(value, torch.nn.Module):
            pytest.fail("copied")
        return original(value, *memo)

    monkeypatch.setattr(local, "MOST_PARAMETERS", 1000)
    monkeypatch.setattr(copy, "deepcopy", deepcopy)
    for model in (tiny, loaded(tiny)):
        assert TransformerEncoder(model).runtime == "sentence-transformers on cpu"


def test_a_script_without_a_main_guard_hears_why_its_model_does_not_load(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "script.py").write_text("""if True:
        import sys
        from hybrid_retriever import HybridRetriever, errors
        try:
            HybridRetriever(model=sys.argv[1]).add("text")
        except errors.ModelError as error:
            print("torch" in sys.modules, error)
    """)
    command = [sys.executable, tmp_path / "script.py", tmp_path / "empty"]
    output = subprocess.check_output(command, text=True)
    assert re.fullmatch(r"False cannot load the model .*empty.*\n", output)


def test_a_fork_during_loading_leaves_no_lock_held(tiny, monkeypatch):
    TransformerEncoder(tiny)  # compiled, so that the child has only to open it
    embedder = Embedder(Recipe(tiny))
    is_loading, has_forked = threading.Event(), threading.Event()
    cache_key = TransformerEncoder._cache_key

    def slow_key(self):
        if not is_loading.is_set():
            is_loading.set()
            has_forked.wait(60)
        return cache_key(self)

    def embed():
        embedder.embed(["tides"], Space(), queries=True)

    monkeypatch.setattr(TransformerEncoder, "_cache_key", slow_key)
    thread = threading.Thread(target=embed)
    thread.start()
    is_loading.wait(60)
    child = multiprocessing.get_context("fork").Process(target=embed, daemon=True)
    child.start()
    has_forked.set()
    thread.join()
    child.join(60)
    assert child.exitcode == 0


def test_passages_fit_an_encoder_that_cannot_count_tokens(minilm):
    numbers = np.random.default_rng(0).uniform(0, 100, (70, 3))
    encoder = WordEncoder()
    HybridRetriever(model=encoder).add("\n".join(f"{a:.1f},{b:.1f},{c:.1f}" for a, b, c in numbers))
    assert 0 < max(map(minilm.count_tokens, encoder.documents)) <= 510


def test_short_names_are_stored_in_full_and_never_taken_for_a_model_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("english").mkdir()  # of documents, say
    assert recipe_fields("english")["model"] == DEFAULT_MODEL
    assert recipe_fields("fast")["model"] == "ibm-granite/granite-embedding-30m-english"
    Path("english/modules.json").touch()
    with pytest.raises(InputError, match=r"or '\./english'"):
        HybridRetriever(model="english")
    for folder in ("./english", Path("english")):
        assert recipe_fields(folder)["model"] == str(tmp_path / "english")
