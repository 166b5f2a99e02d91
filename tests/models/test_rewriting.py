"""A rewritten graph does less, and gives what the model gives."""

import numpy as np
import pytest
import torch
from conftest import MINILM
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer
from transformers import AutoConfig, AutoModel, AutoTokenizer

from hybrid_retriever.models.compiler.pipeline import export, simplify
from hybrid_retriever.models.compiler.quantization import integer_weights, quantize
from hybrid_retriever.models.session import open_session

WIDTH, LAYERS, REACH, MOST_TOKENS = 32, 4, 4, 48
SHAPE = {"hidden_size": WIDTH, "num_hidden_layers": LAYERS, "num_attention_heads": 4}
SHAPE |= {"intermediate_size": 48, "vocab_size": 200, "pad_token_id": 0}
OPTIONS = {
    "bert": {},
    "roberta": {},
    # Layers 0 and 3 see everything, or only layer 0 does.
    "modernbert": {"local_attention": 2 * REACH},
    "modernbert, ending in windows": {
        "local_attention": 2 * REACH,
        "global_attn_every_n_layers": 4,
    },
}


def tokens(length):
    ids = np.random.default_rng(length).integers(5, 200, length)
    return {"tokens": np.array([ids, 0 * ids])}


def rewritten(folder, kind, pooling):
    """A small random model, and its graph."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind.split(",")[0], **SHAPE, **OPTIONS[kind])
    network = AutoModel.from_config(config)
    for weights in network.parameters():  # as made, biases are zero and attention is flat
        weights.data += 0.2 * torch.randn_like(weights)
    network.save_pretrained(folder)
    names = ["input_ids", "attention_mask"]
    AutoTokenizer.from_pretrained(MINILM, model_input_names=names).save_pretrained(folder)
    modules = [Transformer(str(folder)), Pooling(WIDTH, pooling)]
    model = SentenceTransformer(modules=modules, device="cpu").eval()
    graph = export(model, "sentence_embedding", tokens(20)["tokens"], fuse_attention=True)
    simplify(graph, [tokens(7), tokens(20)], MOST_TOKENS)
    return model, graph


@pytest.mark.parametrize(
    ("kind", "pooling", "rows"),
    [
        ("bert", "mean", [48, 48, 48, 48]),
        ("bert", "lasttoken", [48, 48, 48, 48]),
        ("roberta", "cls", [48, 48, 48, 1]),
        ("modernbert", "max", [48, 48, 48, 48]),
        ("modernbert, ending in windows", "cls", [1 + 3 * REACH, 1 + 2 * REACH, 1 + REACH, 1]),
    ],
)
def test_only_rows_that_are_read_are_computed_and_no_result_changes(tmp_path, kind, pooling, rows):
    model, graph = rewritten(tmp_path, kind, pooling)
    graph.save(file := tmp_path / "model.onnx")
    session = open_session(str(file))
    for length in range(1, MOST_TOKENS + 1):
        ids = torch.from_numpy(tokens(length)["tokens"][:1])
        with torch.no_grad():
            expected = model({"input_ids": ids, "attention_mask": torch.ones_like(ids)})
        [found] = session.run(None, tokens(length))
        np.testing.assert_allclose(found, expected["sentence_embedding"], atol=1e-4)

    activations = [node.output for node in graph.nodes("Gelu")]
    seen = graph.observe(activations, [tokens(MOST_TOKENS)])
    assert [seen[name][0].shape[1] for name in activations] == rows
    assert not graph.nodes("Transpose", "Neg", "Split")

    quantize(graph)
    assert not graph.nodes("Linear", "MatMul")
    graph.save(file)
    [rough] = open_session(str(file)).run(None, tokens(MOST_TOKENS))
    assert np.linalg.norm(rough - found) < 0.1 * np.linalg.norm(found)


def test_two_neighbouring_products_fit_in_16_bits():
    weight = np.random.default_rng(0).standard_t(3, (64, 5000)).astype(np.float32)
    weight[:, 0], weight[:, 1] = 1, 0
    integers, scales = integer_weights(weight)
    assert (np.abs(integers * scales - weight) <= 0.501 * scales).all()
    for one_sign in (integers.clip(min=0), integers.clip(max=0)):
        sums = 255 * (one_sign[1:].astype(int) + one_sign[:-1])
        assert np.abs(sums).max() < 2**15
