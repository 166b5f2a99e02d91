"""A model as an expert runs it without this package: an int8 graph on ONNX Runtime."""

import functools
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks.vectors import MINILM, cache_folder
from hybrid_retriever.documents import Array
from hybrid_retriever.models.base import WINDOW
from hybrid_retriever.models.loading import load
from hybrid_retriever.models.session import MOST_THREADS_PER_TEXT, SLOWER_FUSIONS
from hybrid_retriever.parallel import cores

PUBLISHED_MINILM = "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"
MINILM_WINDOW = 256  # as in sentence-transformers; the tokenizer's own file says 128


class QuantisedModel:
    """One text a call, so no padding: a thread a core for passages, and all cores for a query.

    MiniLM's graph is the published one. Any other is made by ONNX Runtime's own tool.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        graph, self._tokenizer = _published() if name == MINILM else _exported(name)
        self._tokenizer.no_padding()
        self._narrow = _session(graph, threads=1)
        self._wide = _session(graph, min(cores(), MOST_THREADS_PER_TEXT))
        self._inputs = [each.name for each in self._wide.get_inputs()]

    def query(self, text: str) -> Array:
        return self._vector(self._wide, self._tokenizer.encode(text))

    def passages(self, texts: Sequence[str]) -> Array:
        encodings = self._tokenizer.encode_batch_fast(list(texts))
        with ThreadPoolExecutor(cores(), initializer=_flush_denormals) as pool:
            return np.stack(
                list(pool.map(functools.partial(self._vector, self._narrow), encodings))
            )

    def _vector(self, session: Any, encoding: Any) -> Array:
        rows = np.array([encoding.ids, encoding.attention_mask, encoding.type_ids])
        inputs = {"input_ids": rows[:1], "attention_mask": rows[1:2], "token_type_ids": rows[2:]}
        [[output]] = session.run(None, {name: inputs[name] for name in self._inputs})
        vector: Array = output.mean(axis=0) if self.name == MINILM else output
        return vector / np.linalg.norm(vector)


@functools.cache
def quantised(name: str) -> QuantisedModel:
    return QuantisedModel(name)


def _session(graph: str, threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.enable_mem_pattern = False
    return onnxruntime.InferenceSession(graph, options, disabled_optimizers=SLOWER_FUSIONS)


def _flush_denormals() -> None:
    """In this thread alone. Without it, a masked attention takes three times as long."""
    import torch

    torch.set_flush_denormal(True)


def _published() -> tuple[str, Any]:
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.enable_truncation(MINILM_WINDOW)
    return hf_hub_download(*PUBLISHED_MINILM), tokenizer


def _exported(name: str) -> tuple[str, Any]:
    folder = cache_folder() / "quantised" / name.strip("/").replace("/", "--")
    if not (folder / "tokenizer.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        model = load("SentenceTransformer", name, "cpu")
        _export(model, folder / "model.onnx")
        tokenizer = model.tokenizer.backend_tokenizer
        tokenizer.enable_truncation(min(model.max_seq_length, WINDOW))
        tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder / "model.onnx"), Tokenizer.from_file(str(folder / "tokenizer.json"))


def _export(model: Any, file: Path) -> None:
    """With its pooling, and with the settings that made the published graph."""
    import torch
    from onnxruntime.quantization import quantize_dynamic

    class Pooled(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, ids: Any) -> Any:
            features = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
            return self.model(features)["sentence_embedding"]

    model[0].auto_model.set_attn_implementation("eager")  # it traces to the fewest nodes
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(
            Pooled().eval(),
            (torch.arange(100)[None],),
            f"{folder}/float.onnx",
            input_names=["input_ids"],
            dynamic_axes={"input_ids": {1: "length"}},
            opset_version=20,
            dynamo=False,
        )
        quantize_dynamic(
            f"{folder}/float.onnx", file, ["MatMul"], per_channel=True, reduce_range=True
        )
