"""The commands that make an index ready to be served."""

import os
import tempfile
from typing import Annotated

import typer

from hybrid_retriever.cli.options import IndexOption, note, open_retriever
from hybrid_retriever.errors import InputError, StorageError
from hybrid_retriever.text.display import printable

UNCOMPILED = "sentence-transformers"  # how such a runtime's name begins


def prepare_command(
    index: IndexOption,
    rerank: Annotated[bool, typer.Option("--rerank", help="The default reranker too.")] = False,
) -> int:
    """Download and compile all that searching an index needs.

    A process then starts quickly with no network, no torch and a read-only disk, on any processor
    of this architecture. All goes into HYBRID_RETRIEVER_CACHE, or else the user's cache folder.
    The status is 1 if a model will still need torch.

    \b
    Example:
      HYBRID_RETRIEVER_CACHE=/opt/cache hybrid-retriever prepare --index kb --rerank
    """
    from hybrid_retriever.cache import cache_folder

    folder = cache_folder()
    with open_retriever(index) as retriever:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            cure = "set HYBRID_RETRIEVER_CACHE to a folder that is writable"
            raise StorageError(f"cannot use {folder}: {error.strerror}; {cure}") from error
        facts = retriever.info()  # which loads the model
    if "model" in facts["undecided"]:
        raise InputError("this index has yet to choose its model; add documents first")
    runtimes = {facts["model"]: facts["runtime"]} if facts["model"] else {}
    if rerank:
        from hybrid_retriever.models.rerank import DEFAULT_RERANKER, CrossEncoderReranker

        runtimes[DEFAULT_RERANKER] = CrossEncoderReranker(DEFAULT_RERANKER).runtime
    note("Compiling the search, for this processor and for any")
    _compile_kernels()
    for name, runtime in runtimes.items():
        print(printable(f"{name}: {runtime}"))
    print(printable(f"Prepared in {folder}."))
    if slow := [name for name, runtime in runtimes.items() if runtime.startswith(UNCOMPILED)]:
        note(f"warning: {slow[0]} is not compiled, so it needs torch and its own files (HF_HOME)")
    return int(bool(slow))


def _compile_kernels() -> None:
    """numba compiles for one processor in a process."""
    from hybrid_retriever.cli.precompile import precompile
    from hybrid_retriever.jit import ANY_PROCESSOR
    from hybrid_retriever.models.child_process import call_in_child
    from hybrid_retriever.parallel import map_threads

    portable = {"NUMBA_CPU_NAME": ANY_PROCESSOR, "NUMBA_CPU_FEATURES": ""}
    is_own = os.environ.get("NUMBA_CPU_NAME") == ANY_PROCESSOR
    targets = [portable] if is_own else [portable, {}]
    map_threads(lambda target: call_in_child(precompile, **target), targets)


def configure_command(
    index: IndexOption,
    keyword_fallback: Annotated[
        bool, typer.Option(help="While a hosted model is down, search by keywords and do not fail.")
    ],
) -> None:
    """Store a setting for every search of an index, by any process.

    \b
    Example:
      hybrid-retriever configure --index kb --keyword-fallback
    """
    with open_retriever(index) as retriever:
        retriever.configure(keyword_fallback=keyword_fallback)
    outcome = "fall back to keywords" if keyword_fallback else "fail"
    print(f"Searches {outcome} while a hosted model is down.")
