"""Loads a model by its fastest path, compiling it on first use and caching the result."""

import copy
import hashlib
import json
import logging
import os
import shutil
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from hybrid_retriever.documents import Array
from hybrid_retriever.errors import ModelError
from hybrid_retriever.runtime.cache import cache_folder, writable
from hybrid_retriever.runtime.session import Input, Runner

log = logging.getLogger(__name__)

RECIPE = 3  # raise it when a change here should compile cached models again
LONGEST_INPUT = 512  # tokens; attention is quadratic, and long passages dilute a vector
CHATTY = ("sentence_transformers", "transformers")
_loading = threading.Lock()  # torch's exporter keeps global state


class Model(ABC):
    """A sentence-transformers model, compiled if it can be. Subclasses say which kind it is.

    `facts` is what the cache keeps about the model, so that later processes need no torch.
    """

    library_class: str

    def __init__(self, source: Any) -> None:
        self._original: Any = None if isinstance(source, str) else source
        self._runner: Runner | None = None
        self._original_is_free = threading.Lock()  # its tokenizer cannot be shared
        self.name = source if isinstance(source, str) else name_of(source)
        with _loading:
            if self._original is not None and self._original.device.type != "cpu":
                self._adopt_original()
            elif not self._open(folder := cache_folder() / self._cache_key()):
                self._compile(writable(folder.parent) / folder.name)
        if self._runner is None and self._original is None:
            self._original = self._load_original()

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
        with self._original_is_free:
            return self._run_original(self._original, texts, **options)

    def _inputs(self, texts: Sequence[Input], **options: Any) -> Sequence[Input]:
        return texts

    def _describe(self) -> dict[str, Any]:
        return {}

    @abstractmethod
    def _run_original(self, model: Any, texts: Sequence[Input], **options: Any) -> Array: ...

    @abstractmethod
    def _write_graph(self, model: Any, file: Path) -> str | None:
        """Compile `model` into `file`; return the precision, or None if it cannot be done."""

    def _open(self, folder: Path) -> bool:
        try:
            self.facts: dict[str, Any] = json.loads((folder / "facts.json").read_bytes())
            self._tokenizer_json = (folder / "tokenizer.json").read_text("utf-8")
            if self.facts["precision"]:
                self._runner = Runner(str(folder / "model.onnx"), self._truncating_tokenizer())
        except Exception:  # absent or damaged: either way it is compiled again
            return False
        return True

    def _compile(self, folder: Path) -> None:
        from filelock import FileLock

        with FileLock(folder.with_suffix(".lock")):
            if self._open(folder):  # another process got there first
                return
            self._original = self._original or self._load_original()
            self._adopt_original()
            if self._original.device.type != "cpu":
                return
            log.info("Compiling %s for this processor (once)", self.name)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            if self._tokenizer_json:
                exact = copy.deepcopy(self._original).float().eval()
                with _quietly():
                    self.facts["precision"] = self._write_graph(exact, folder / "model.onnx")
            (folder / "tokenizer.json").write_text(self._tokenizer_json, "utf-8")
            (folder / "facts.json").write_text(json.dumps(self.facts))  # last: it marks the end
            if self._open(folder) and self._runner:
                self._original = None

    def _adopt_original(self) -> None:
        tokenizer = getattr(self._original, "tokenizer", None)
        backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
        self._tokenizer_json = ""
        if isinstance(backend, Tokenizer):
            own = Tokenizer.from_str(backend.to_str())
            own.no_padding()
            own.no_truncation()
            self._tokenizer_json = own.to_str()
        window = int(min(self._original.max_seq_length or LONGEST_INPUT, LONGEST_INPUT))
        self.facts = {"precision": None, "window": window}
        self.facts |= self._describe()

    def _truncating_tokenizer(self) -> Any:
        tokenizer = Tokenizer.from_str(self._tokenizer_json)
        tokenizer.enable_truncation(self.facts["window"])
        return tokenizer

    def _load_original(self) -> Any:
        log.info("Loading %s", self.name)
        import sentence_transformers

        load = getattr(sentence_transformers, self.library_class)
        try:
            try:
                with _quietly():
                    model = load(self.name, local_files_only=True)  # no waiting on the network
            except Exception:
                if os.path.isabs(self.name) or self.name.startswith("."):
                    raise
                log.info("Downloading %s", self.name)
                with _quietly():
                    model = load(self.name)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            raise ModelError(
                f"cannot load the model {self.name!r}: {cause} "
                "(give a sentence-transformers name or folder; a first use needs the network)"
            ) from error
        return model.float() if model.device.type == "cpu" else model

    def _cache_key(self) -> str:
        """Covers whatever the compiled model depends on, without loading anything."""
        gpus = [shutil.which("nvidia-smi"), os.environ.get("CUDA_VISIBLE_DEVICES")]
        parts = [RECIPE, version("onnxruntime"), self.library_class, self.name, gpus[0] and gpus]
        key = hashlib.sha256(repr(parts).encode())
        if self._original is not None:
            self._adopt_original()
            key.update(repr((self._original, self.facts, self._tokenizer_json)).encode())
            for weights in self._original.state_dict().values():
                key.update(weights.float().contiguous().numpy())
        elif os.path.isdir(self.name):
            for file in sorted(Path(self.name).rglob("*")):
                key.update(repr((file, file.stat().st_size, file.stat().st_mtime_ns)).encode())
        return key.hexdigest()[:24]


def name_of(model: Any) -> str:
    """The name or folder that a loaded model came from."""
    origin = getattr(getattr(model, "tokenizer", None), "name_or_path", "")
    return str(origin or model.model_card_data.base_model or type(model).__name__)


@contextmanager
def _quietly() -> Iterator[None]:
    """Hold back the libraries' bars, and advice about a model that is about to be compiled."""
    from transformers.utils import logging as library

    loggers = {each: each.level for each in map(logging.getLogger, CHATTY)}
    hook = library.set_tqdm_hook(lambda bar, given, named: bar(*given, **named | {"disable": True}))
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)
        library.set_tqdm_hook(hook)
