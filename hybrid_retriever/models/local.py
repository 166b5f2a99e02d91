"""Runs a model by its fastest path, compiling it on first use and caching the result."""

import copy
import functools
import hashlib
import json
import logging
import os
import shutil
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from hybrid_retriever.cache import cache_folder, writable
from hybrid_retriever.documents import Array
from hybrid_retriever.errors import ModelError
from hybrid_retriever.models.child_process import call_in_child, can_start_child
from hybrid_retriever.models.failures import is_lasting, summary
from hybrid_retriever.models.loading import load, name_of, quietly
from hybrid_retriever.models.session import Input, Runner
from hybrid_retriever.parallel import ThreadLock

log = logging.getLogger(__name__)

RECIPE = 4  # raise it when a change here gives other graphs
LONGEST_INPUT = 512  # tokens; attention is quadratic, and long passages dilute a vector
MOST_PARAMETERS = 380_000_000  # float and integer weights together must fit ONNX's 2 GB
_loading = ThreadLock()  # torch's exporter keeps global state


class Model(ABC):
    """A sentence-transformers model, compiled if it can be. Subclasses say which kind it is.

    `source` is a name, a folder or a loaded model, and `overrides` replace settings of its own.
    `facts` is what the cache keeps about the model, so that later processes need no torch.
    """

    library_class: str
    facts: dict[str, Any]

    def __init__(self, source: Any, **overrides: Any) -> None:
        self._set_source(source, overrides)
        with _loading():
            if isinstance(source, str) or self._is_worth_compiling(source):
                self._open_or_compile(cache_folder() / self._cache_key())
            if self._runner is None:
                self._original = self._load_original()
                self._read_facts(self._original)

    @property
    def is_compiled(self) -> bool:
        return self._runner is not None

    @property
    def runtime(self) -> str:
        """Which path runs the model, for people to read."""
        if self._runner:
            return f"ONNX Runtime, {self.facts['precision']}"
        return f"sentence-transformers on {self._original.device}"

    def _run(self, texts: Sequence[Input], **options: Any) -> Array:
        if self._runner:
            return self._runner(self._inputs(texts, **options))
        with self._original_is_free():
            return self._run_original(self._original, texts, **options)

    def _inputs(self, texts: Sequence[Input], **options: Any) -> Sequence[Input]:
        return texts

    @abstractmethod
    def _add_facts(self, model: Any) -> None:
        """Add to `facts` what this kind of model needs, or refuse a model of another kind."""

    @abstractmethod
    def _run_original(self, model: Any, texts: Sequence[Input], **options: Any) -> Array: ...

    @abstractmethod
    def _write_graph(self, model: Any, file: Path) -> str | None:
        """Compile `model` into `file`; return the precision, or None if no graph is faithful."""

    def _set_source(self, source: Any, overrides: dict[str, Any]) -> None:
        self.source = source
        self.name = source if isinstance(source, str) else name_of(source)
        self.overrides = {name: value for name, value in overrides.items() if value is not None}
        self._runner: Runner | None = None
        self._original_is_free = ThreadLock()  # its tokenizer cannot be shared

    def _open_or_compile(self, folder: Path) -> None:
        is_open = self._open(folder)
        if not self.is_compiled and not find_spec("sentence_transformers"):
            raise ModelError(
                f"{self.name!r} is not compiled in {folder.parent}, and sentence-transformers is "
                "not installed; install it, or run `hybrid-retriever prepare` where it is, with "
                "the same HYBRID_RETRIEVER_CACHE and the same version of onnxruntime"
            )
        if is_open:
            return
        try:
            folder = writable(folder.parent) / folder.name
            if self._should_compile_in_child():
                # A user's subclass may be one that no other process can import.
                kind: Any = next(c for c in type(self).__mro__ if "library_class" in vars(c))
                call_in_child(functools.partial(kind._compile, self.name, self.overrides, folder))
            else:
                self._compile(self.source, self.overrides, folder)
        except ModelError:
            raise
        except Exception as error:  # the model may still run as it is
            log.warning(
                "Could not compile %s (%s); it runs more slowly now, and its next use tries again",
                self.name,
                summary(error),
            )
        self._open(folder)

    def _should_compile_in_child(self) -> bool:
        """To keep torch out of this process, unless it is here or will be needed for a GPU."""
        return "torch" not in sys.modules and not shutil.which("nvidia-smi") and can_start_child()

    def _open(self, folder: Path) -> bool:
        try:
            self.facts = json.loads((folder / "facts.json").read_bytes())
            if self.facts["precision"]:
                self._tokenizer_json = (folder / "tokenizer.json").read_text("utf-8")
                self._runner = Runner(str(folder / "model.onnx"), self._truncating_tokenizer())
        except Exception:  # absent or damaged: either way it is compiled again
            return False
        return True

    @classmethod
    def _compile(cls, source: Any, overrides: dict[str, Any], folder: Path) -> None:
        """Fill `folder` with a graph, or with the finding that there can be none."""
        from filelock import FileLock

        self = cls.__new__(cls)
        self._set_source(source, overrides)
        with FileLock(folder.with_suffix(".lock")):
            if self._open(folder):  # another process got there first
                return
            if isinstance(source, str) and _has_gpu():
                return
            model = self._load_original("cpu")
            self._read_facts(model)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            if self._tokenizer_json and self._is_worth_compiling(model):
                log.info("Compiling %s for this processor (once)", self.name)
                self.facts["precision"] = self._try_graph(model, folder)
            (folder / "tokenizer.json").write_text(self._tokenizer_json, "utf-8")
            (folder / "facts.json").write_text(json.dumps(self.facts))  # last: it marks the end

    def _try_graph(self, model: Any, folder: Path) -> str | None:
        exact = copy.deepcopy(model).float().eval()
        try:
            with quietly():
                return self._write_graph(exact, folder / "model.onnx")
        except Exception as error:  # a model's own code may raise anything while it is traced
            if not is_lasting(error, folder.with_suffix(".failure")):
                raise
            log.warning("%s cannot be compiled (%s), so it is slower", self.name, summary(error))
            return None

    @staticmethod
    def _is_worth_compiling(model: Any) -> bool:
        if model.device.type != "cpu" or model.transformers_model is None:
            return False
        return bool(sum(weights.numel() for weights in model.parameters()) <= MOST_PARAMETERS)

    def _load_original(self, device: str | None = None) -> Any:
        if not isinstance(self.source, str):
            return self.source
        log.info("Loading %s", self.name)
        model = load(self.library_class, self.name, device)
        if "window" in self.overrides:
            model.max_seq_length = self.overrides["window"]
        return model

    def _read_facts(self, model: Any) -> None:
        self._tokenizer_json = _tokenizer_json(model)
        window = int(min(model.max_seq_length or LONGEST_INPUT, LONGEST_INPUT))
        self.facts = {"precision": None, "window": window}
        self._add_facts(model)

    def _truncating_tokenizer(self) -> Any:
        tokenizer = Tokenizer.from_str(self._tokenizer_json)
        tokenizer.enable_truncation(self.facts["window"])
        return tokenizer

    def _cache_key(self) -> str:
        """Covers whatever the compiled model depends on, without loading anything."""
        gpus = [shutil.which("nvidia-smi"), os.environ.get("CUDA_VISIBLE_DEVICES")]
        parts = [RECIPE, version("onnxruntime"), self.library_class, self.name, gpus[0] and gpus]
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


def _has_gpu() -> bool:
    """Apple's does not count: torch beside FAISS is known to crash there."""
    from sentence_transformers.util import get_device_name

    return get_device_name() not in ("cpu", "mps")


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
