"""Loads a model through sentence-transformers: whole, or not at all.

Where a file or a weight is missing, the libraries go on with mean pooling, another window, an empty
vocabulary or random weights. The hub's cache often holds only part of a model.
"""

import copy
import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

from hybrid_retriever.errors import ModelError

log = logging.getLogger(__name__)

VERBOSE_LIBRARIES = ("sentence_transformers", "transformers")
MODULES_FILE = "modules.json"
TOKENIZER_FILE = "tokenizer_config.json"
PROMPTS_FILE = "config_sentence_transformers.json"


def load(library_class: str, name: str, device: str = "cpu") -> Any:
    """The model of a folder or the hub. One that is whole on disk causes no traffic."""
    import sentence_transformers

    def read(local: bool) -> Any:
        with quietly():
            model_class = getattr(sentence_transformers, library_class)
            model = model_class(name, device="cpu", local_files_only=local)
        _check_vocabulary(model)
        return model

    is_folder = os.path.isdir(name) or os.path.isabs(name) or name.startswith(".")
    try:
        model = read(local=True) if is_folder else _from_hub(name, read)
    except MemoryError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"cannot load the model {name!r}: {cause} "
            "(give a sentence-transformers name or folder; a first use needs the network)"
        ) from error
    try:
        model.to(device)
    except Exception as error:  # such as too little memory
        _warn_of_gpu(device, error)
        model.to("cpu")
    return model.float() if model.device.type == "cpu" else model


def usable_device() -> str:
    """A GPU that torch can compute on, or "cpu". Beside FAISS, torch may crash on Apple's."""
    import torch
    from sentence_transformers.util import get_device_name

    if (device := str(get_device_name())) in ("cpu", "mps"):
        return "cpu"
    try:
        ones = torch.ones(2, 2, device=device)
        (ones @ ones).sum().item()
    except Exception as error:  # an old driver, or a build of torch without code for this GPU
        _warn_of_gpu(device, error)
        return "cpu"
    return device


def _warn_of_gpu(device: str, error: Exception) -> None:
    cause = str(error).strip().partition("\n")[0]
    log.warning("The GPU %s cannot be used (%s), so the model runs on the CPU", device, cause)


def float32_copy(model: Any) -> Any:
    """It shares those weights that are float32 already."""
    shared = {id(each): each for each in model.parameters() if str(each.dtype) == "torch.float32"}
    return copy.deepcopy(model, shared).float()


def name_of(model: Any) -> str:
    """The name or folder that a loaded model came from."""
    origin = getattr(getattr(model, "tokenizer", None), "name_or_path", "")
    return str(origin or model.model_card_data.base_model or type(model).__name__)


def is_saved_classifier(model: Any) -> bool:
    """Whether its files hold a layer that scores a whole text, as a reranker's do."""
    architectures = getattr(model.config, "architectures", None) or ()
    return any(name.endswith("Classification") for name in architectures)


def check_weights(model: Any, name: str) -> None:
    """Refuse a model that is not the network that was trained."""
    network = model.transformers_model
    auto_map = getattr(model.config, "auto_map", None) or {}
    own = {path.rpartition(".")[2] for auto, path in auto_map.items() if "Model" in auto}
    is_stock = type(network).__module__.startswith("transformers.")
    if own and is_stock and not own & {type(network).__name__, type(network.base_model).__name__}:
        raise ModelError(
            f"the model {name!r} needs its own code ({min(own)}); if you trust that, load it with "
            "trust_remote_code=True, and pass it in"
        )
    if missing := untrained_weights(model):
        raise ModelError(
            f"the model {name!r} would run with random weights: its files lack {len(missing)}, "
            f"such as {missing[0]}; if it needs trust_remote_code, load it so, and pass it in"
        )


def untrained_weights(model: Any) -> list[str]:
    """The names of those that were neither loaded from its files nor trained since."""
    if (network := model.transformers_model) is None:
        return []
    # Only a classifier reads the pooler, and an adapter's weights are new on purpose.
    ignored = (
        ("lora_",) if type(network).__name__.endswith("Classification") else ("lora_", "pooler")
    )
    missing = {
        name: weights
        for name, weights in network.named_parameters()
        # transformers marks what it has loaded, and reports the rest only in its log.
        if not hasattr(weights, "_is_hf_initialized") and not any(map(name.__contains__, ignored))
    }
    # Biases start as zeros, and the scales of norms as ones. Training moves them.
    vectors = (weights for weights in missing.values() if weights.ndim == 1)
    is_trained = any(((each != 0) & (each != 1)).any() for each in vectors)
    return [] if is_trained else list(missing)


@contextmanager
def quietly() -> Iterator[None]:
    """Hold back the libraries' bars, and advice about a model that is about to be compiled."""
    from transformers.utils import logging as library

    loggers = {each: each.level for each in map(logging.getLogger, VERBOSE_LIBRARIES)}
    hook = library.set_tqdm_hook(lambda bar, given, named: bar(*given, **named | {"disable": True}))
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)
        library.set_tqdm_hook(hook)


def _from_hub(name: str, read: Callable[[bool], Any]) -> Any:
    try:
        model = read(True)
    except MemoryError:
        raise
    except Exception:  # the libraries' errors for a missing file share no base
        log.info("Downloading %s", name)
        model = read(False)
    while _fetch_missing(model):  # without a network, the library passes over these files too
        model = read(False)
    return model


def _fetch_missing(model: Any) -> bool:
    """Download the settings that `model` was loaded without. Return whether it has any."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

    if model.config is None:  # no transformer, and other modules raise if a file is missing
        return False
    repository = model.config.name_or_path
    for file in _missing_files(repository, model):
        try:
            hf_hub_download(repository, file, cache_dir=_hub_cache())
        except RemoteEntryNotFoundError:
            continue
        except LocalEntryNotFoundError as error:
            raise OSError(
                f"its download may be incomplete: {file} is missing, and the hub cannot be reached"
            ) from error
        log.info("Downloading the rest of %s", repository)
        return True
    return False


def _missing_files(repository: str, model: Any) -> list[str]:
    """Files of settings that are neither on disk nor known not to exist."""
    from huggingface_hub import get_cached_repo_tree, try_to_load_from_cache
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    def cached(file: str) -> Any:
        return try_to_load_from_cache(repository, file, cache_dir=_hub_cache())

    def settings(file: str) -> Any:
        path = cached(file)
        return json.loads(Path(path).read_bytes()) if isinstance(path, str) else {}

    if modules := settings(MODULES_FILE):
        folders = [PurePosixPath(module["path"]) for module in modules]
        files = [str(folders[0] / file) for file in (TOKENIZER_FILE, "sentence_bert_config.json")]
        # Many older models have no file of prompts. Releases that write this key write one.
        if any("include_prompt" in settings(str(each / "config.json")) for each in folders[1:]):
            files.append(PROMPTS_FILE)
    else:
        files = [TOKENIZER_FILE] if is_saved_classifier(model) else [TOKENIZER_FILE, MODULES_FILE]
    with suppress(CachedRepoTreeNotFoundError):  # a download of a whole repository keeps its list
        listed = {file.path for file in get_cached_repo_tree(repository, cache_dir=_hub_cache())}
        files = [file for file in (*files, PROMPTS_FILE) if file in listed]
    return [file for file in files if cached(file) is None]


def _check_vocabulary(model: Any) -> None:
    tokenizer: Any = getattr(model, "tokenizer", None)
    if not hasattr(tokenizer, "get_added_vocab"):
        return
    if len(tokenizer) - len(tokenizer.get_added_vocab()) <= 1:  # at most the mark for a space
        raise OSError("the files of its tokenizer are missing")


def _hub_cache() -> str | None:
    return os.environ.get("SENTENCE_TRANSFORMERS_HOME")
