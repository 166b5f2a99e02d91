"""Runs a model by its fastest path, compiling it on first use and caching the result."""

import functools
import hashlib
import json
import logging
import os
import shutil
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock
from tokenizers import Tokenizer

from hybrid_retriever.cache import cache_folder, is_usable
from hybrid_retriever.documents import Array
from hybrid_retriever.errors import ModelError
from hybrid_retriever.forks import limit_inherited_torch
from hybrid_retriever.models.base import WINDOW, ModelKind
from hybrid_retriever.models.loading import (
    check_weights,
    float32_copy,
    load,
    name_of,
    quietly,
    usable_device,
)
from hybrid_retriever.models.session import Input, Runner, is_out_of_resources
from hybrid_retriever.parallel import ThreadLock
from hybrid_retriever.processes import call_in_child, can_start_child

log = logging.getLogger(__name__)

COMPILER_VERSION = 5  # raise it when a change gives other graphs
MOST_PARAMETERS = 380_000_000  # float and integer weights together must fit ONNX's 2 GB
# These calibrate a compiled model, and the next check it against the original.
CALIBRATION_TEXTS = [
    "why does the upload fail?",
    "Tenants must give thirty days' notice in writing. The deposit ($1,250) is returned within two "
    "weeks, less the cost of any repairs.\nSee section 4.2 for exceptions.",
    "In a randomised trial of 412 patients, low-dose aspirin reduced platelet aggregation "
    "(p < 0.01), but had no effect on IL-6 expression or on mortality after five years. These "
    "results suggest that inflammation is regulated by another pathway.",
    "def retry(call, attempts=3):\n    for i in range(attempts):\n        yield call(timeout=2**i)",
    "The river town grew around a Roman bridge. After the fire of 1731 it was rebuilt in brick, "
    "and the railway, which came in 1858, made it the largest wool market in the north.",
    "Der Zug fährt um acht. Поезд уходит в восемь. 火车八点出发。",
]

CHECK_TEXTS = [
    "Who Signed the Treaty?",
    "reset a forgotten password",
    "The proxy logs ERR_CONN_RESET when a peer hangs up. Raise max_retry_count, then restart it.",
    # Long enough to cross a sliding attention window, and to be cut by a short one.
    " ".join(
        f"On day {day} the crew measured {what}, and wrote the result in the log."
        for day, what in enumerate(["wind", "salinity", "the depth of the ice", "fuel"] * 4)
    ),
]

_loading = ThreadLock()  # torch's exporter keeps global state
_uncached: dict[Path, tuple[dict[str, Any], str, Runner | None]] = {}  # the folder is read-only


class Samples(NamedTuple):
    """What the compiler needs for one kind of model."""

    output: str  # the feature of the model that the graph gives
    calibration: Sequence[Input]
    checks: Sequence[Input]
    error: Callable[[Array], float]  # of the outputs for `checks`, on the scale of 1 - cosine


class LocalModel(ABC):
    """A sentence-transformers model, compiled if it can be: an encoder or a reranker.

    `source` is a name, a folder or a loaded model, and `overrides` replace settings of its own.
    `facts` is what the cache keeps about the model, so that later processes need no torch.
    """

    library_class: str
    facts: dict[str, Any]
    runtime: str
    _tokenizer_file: Path | None = None  # in the cache

    def __init__(self, source: Any, **overrides: Any) -> None:
        self.source = source
        self.name = source if isinstance(source, str) else name_of(source)
        self.overrides = {name: value for name, value in overrides.items() if value is not None}
        self._runner: Runner | None = None
        self._original_lock = ThreadLock()  # its tokenizer cannot be shared
        limit_inherited_torch()
        with _loading():
            if isinstance(source, str) or _is_compilable(source):
                self._open_or_compile(cache_folder() / self._cache_key())
            self.kind: ModelKind = "compiled" if self._runner else "torch"
            if self._runner:
                self.runtime = f"ONNX Runtime, {self.facts['precision']}"
            else:
                self._original = self._load_original()
                self._read_facts(self._original)
                self.runtime = f"sentence-transformers on {self._original.device}"

    def _run(self, texts: Sequence[Input], **options: Any) -> Array:
        if self._runner:
            return self._runner(texts)
        limit_inherited_torch()
        with self._original_lock():
            return self._run_original(self._original, texts, **options)

    def _truncation(self, model: Any) -> dict[str, Any]:
        """Options with which the original reads no more than a compiled model would."""
        text = {"max_length": self.facts["window"]}
        is_longer = (model.max_seq_length or 0) > self.facts["window"]
        return (
            {"processing_kwargs": {"text": text}} if is_longer and model.transformers_model else {}
        )

    @abstractmethod
    def _add_facts(self, model: Any) -> None:
        """Add to `facts` what this kind of model needs, or refuse a model of another kind."""

    @abstractmethod
    def _run_original(self, model: Any, texts: Sequence[Input], **options: Any) -> Array: ...

    @abstractmethod
    def _samples(self, model: Any) -> Samples: ...

    def _open_or_compile(self, folder: Path) -> None:
        is_open = self._open(folder)
        if not self._runner and not find_spec("sentence_transformers"):
            raise ModelError(
                f"{self.name!r} is not compiled in {folder.parent}, and sentence-transformers is "
                "not installed; install it, or run `hybrid-retriever prepare` where it is, with "
                "the same HYBRID_RETRIEVER_CACHE and the same version of onnxruntime"
            )
        if is_open:
            return
        try:
            if is_usable(folder.parent):
                self._compile_and_open(folder)
                return
            # Removed at once, as a process that is killed cannot clean up at its exit.
            with tempfile.TemporaryDirectory(prefix="hybrid-retriever-") as temporary:
                if self._compile_and_open(Path(temporary, folder.name), in_memory=True):
                    _uncached[folder] = self.facts, self._tokenizer_json, self._runner
        except ModelError:
            raise
        except Exception as error:  # the model may still run as it is
            message = (
                "Could not compile %s (%s); it runs more slowly now, and its next use tries again"
            )
            log.warning(message, self.name, _summary(error))

    def _compile_and_open(self, folder: Path, in_memory: bool = False) -> bool:
        work = functools.partial(self._compile, folder)
        # A child keeps torch out of this process, unless it is here or will be needed for a GPU.
        if "torch" not in sys.modules and not shutil.which("nvidia-smi") and can_start_child():
            # Importing torch would make a folder of its own in the system's temporary one.
            call_in_child(work, TORCHINDUCTOR_CACHE_DIR=str(folder.parent))
        else:
            work()
        return self._open(folder, in_memory)

    def _open(self, folder: Path, in_memory: bool = False) -> bool:
        if folder in _uncached:
            self.facts, self._tokenizer_json, self._runner = _uncached[folder]
            return True
        try:
            self.facts = json.loads((folder / "facts.json").read_bytes())
            self._tokenizer_json = (folder / "tokenizer.json").read_text("utf-8")
            if self.facts["precision"]:
                file = folder / "model.onnx"
                graph = file.read_bytes() if in_memory else str(file)
                self._runner = Runner(graph, self._truncating_tokenizer())
        except Exception:  # absent or damaged: either way it is compiled again
            return False
        self._tokenizer_file = None if in_memory else folder / "tokenizer.json"
        return True

    def _compile(self, folder: Path) -> None:
        """Fill `folder` with a graph, or with the finding that there can be none."""
        with FileLock(folder.with_suffix(".lock")):
            if self._open(folder):  # another process got there first
                return
            if isinstance(self.source, str) and usable_device() != "cpu":
                return
            model = self._load_original("cpu")
            self._read_facts(model)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            if self._tokenizer_json and _is_compilable(model):
                log.info("Compiling %s for this processor (once)", self.name)
                self.facts["precision"] = self._write_graph(model, folder)
            (folder / "tokenizer.json").write_text(self._tokenizer_json, "utf-8")
            (folder / "facts.json").write_text(json.dumps(self.facts))  # last: it marks the end

    def _write_graph(self, model: Any, folder: Path) -> str | None:
        """Returns the graph's precision, or None if this model can have no graph."""
        exact, tokenizer = float32_copy(model).eval(), self._truncating_tokenizer()
        try:
            from hybrid_retriever.models.compiler.pipeline import compile_model

            with quietly():
                return compile_model(exact, tokenizer, folder / "model.onnx", *self._samples(exact))
        except Exception as error:  # a model's own code may raise anything while it is traced
            if is_out_of_resources(error) or not _is_repeat(error, folder.with_suffix(".failure")):
                raise
            log.warning("%s cannot be compiled (%s), so it is slower", self.name, _summary(error))
            return None

    def _load_original(self, device: str | None = None) -> Any:
        if not isinstance(self.source, str):
            return self.source
        log.info("Loading %s", self.name)
        model = load(self.library_class, self.name, device or usable_device())
        if "window" in self.overrides:
            model.max_seq_length = self.overrides["window"]
        return model

    def _read_facts(self, model: Any) -> None:
        self._tokenizer_json = _tokenizer_json(model)
        self.facts = {"precision": None, "window": int(min(model.max_seq_length or WINDOW, WINDOW))}
        self._add_facts(model)
        check_weights(model, self.name)

    def _truncating_tokenizer(self) -> Any:
        tokenizer = Tokenizer.from_str(self._tokenizer_json)
        tokenizer.enable_truncation(self.facts["window"])
        return tokenizer

    def _cache_key(self) -> str:
        """Covers whatever the compiled model depends on, without loading anything."""
        nvidia = shutil.which("nvidia-smi")
        gpus = nvidia and [nvidia, os.environ.get("CUDA_VISIBLE_DEVICES")]
        parts = [COMPILER_VERSION, version("onnxruntime"), self.library_class, self.name, gpus]
        key = hashlib.sha256(repr([*parts, sorted(self.overrides.items())]).encode())
        if not isinstance(model := self.source, str):
            settings = [model.prompts, model.default_prompt_name, model.max_seq_length]
            settings += [getattr(model, "similarity_fn_name", None), model.config, model.dtype]
            key.update(repr((model, settings, _tokenizer_json(model))).encode())
            for weights in model.state_dict().values():
                key.update(weights.float().contiguous().numpy())
        elif os.path.isdir(self.name):
            for file in sorted(Path(self.name).rglob("*")):
                key.update(repr((file, file.stat().st_size, file.stat().st_mtime_ns)).encode())
        return key.hexdigest()[:24]


def _is_compilable(model: Any) -> bool:
    if model.device.type != "cpu" or model.transformers_model is None:
        return False
    return bool(sum(weights.numel() for weights in model.parameters()) <= MOST_PARAMETERS)


def _tokenizer_json(model: Any) -> str:
    """Empty for a tokenizer that only runs in Python."""
    tokenizer = getattr(model, "tokenizer", None)
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not isinstance(backend, Tokenizer):
        return ""
    own = Tokenizer.from_str(backend.to_str())
    own.no_padding()
    own.no_truncation()
    return str(own.to_str())


def _is_repeat(error: Exception, record: Path) -> bool:
    """Whether the last attempt ended in the same kind of error. `record` remembers it."""
    last = record.read_text("utf-8") if record.exists() else None
    record.write_text(type(error).__name__, "utf-8")
    return last == type(error).__name__


def _summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line:.200}".removesuffix(": ")
