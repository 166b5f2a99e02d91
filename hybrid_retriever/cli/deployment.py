"""The commands that serve an index, and that make it ready to be served."""

import logging
import os
import signal
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict

import typer

from hybrid_retriever.calls import Option, Where
from hybrid_retriever.cli.options import Index, open_retriever
from hybrid_retriever.cli.output import NoteHandler, note
from hybrid_retriever.errors import InputError, StorageError
from hybrid_retriever.text.display import printable

TOKENS_VARIABLE = "HYBRID_RETRIEVER_TOKENS"
TOKENS_HELP = (
    'A JSON file of access tokens, such as [{"token": "...", "scope": {"tenant": "acme"}}]. '
    f"The variable {TOKENS_VARIABLE} can hold that JSON instead."
)


class ServeFlags(TypedDict, total=False):
    host: Annotated[
        str,
        Option(
            "Listen on this address. Any but loopback needs --tokens.",
            "ADDRESS",
            default="127.0.0.1",
        ),
    ]
    port: Annotated[int, Option("Listen on this port. 0 takes a free one.", default=8000)]
    allow_hosts: Annotated[
        Sequence[str],
        Option(
            "Answer to this host name, as behind a proxy. Repeat it for more.",
            "NAME",
            "--allow-host",
        ),
    ]
    writable: Annotated[bool, Option("Allow /add and /delete.", default=False)]
    rerank: Annotated[
        bool, Option('Load a reranker, for requests with "rerank": true.', default=False)
    ]
    sync_every: Annotated[float, Option("Sync the index's sources at this interval.", "SECONDS")]
    allow_deletes: Annotated[bool, Option("Let each sync make large deletions.", default=False)]
    path_prefix: Annotated[
        str, Option("The path under which a proxy serves it, such as /kb.", "PATH")
    ]
    log_requests: Annotated[
        Literal["off", "on", "text"],
        Option("Log a line of JSON for each request. 'text' adds its body.", default="off"),
    ]


def serve_command(
    index: Index,
    flags: ServeFlags,
    tokens: Annotated[Path | None, Option(TOKENS_HELP, "FILE")] = None,
) -> None:
    """Serve an index over HTTP, as JSON and as MCP.

    /openapi.json lists the routes, /mcp is for agents, and / is a page for trying questions.

    Examples:
      hybrid-retriever serve --index kb
      hybrid-retriever serve --index kb --host 0.0.0.0 --tokens tokens.json --sync-every 60
    """
    from hybrid_retriever.service import serve

    logging.getLogger("uvicorn").addHandler(NoteHandler(logging.ERROR))
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        # uvicorn finishes the open requests, and then passes the signal on.
        with suppress(KeyboardInterrupt), open_retriever(index) as retriever:
            serve(retriever, tokens=tokens or os.environ.get(TOKENS_VARIABLE), **flags)
    finally:
        signal.signal(signal.SIGTERM, before)


def mcp_command(index: Index, filter: Where = None) -> None:
    """Serve an index as MCP on standard input and output.

    Its tools only read: search, context, grep, list, outline, get and describe. To the agent, a
    document outside --filter does not exist.

    Example:
      hybrid-retriever mcp --index kb --filter tenant=acme
    """
    from hybrid_retriever.integrations.mcp import mcp_server

    with open_retriever(index) as retriever:
        mcp_server(retriever, filter).run("stdio")


def prepare_command(
    index: Index, rerank: Annotated[bool, Option("Also prepare the default reranker.")] = False
) -> int:
    """Download and compile all that searching an index needs.

    A process then starts quickly with no network, no torch and a read-only disk, on any processor
    of this architecture. The files go into HYBRID_RETRIEVER_CACHE, or else the user's cache folder.
    The exit status is 1 if a model will still need torch.

    Example:
      HYBRID_RETRIEVER_CACHE=/opt/cache hybrid-retriever prepare --index kb --rerank
    """
    from hybrid_retriever.cache import cache_folder, is_usable
    from hybrid_retriever.cli.precompile import precompile
    from hybrid_retriever.models.rerank import DEFAULT_RERANKER, CrossEncoderReranker

    with open_retriever(index) as retriever:
        if not is_usable(folder := cache_folder()):
            advice = "set HYBRID_RETRIEVER_CACHE to a folder that is writable"
            raise StorageError(f"cannot use {folder}; {advice}")
        facts = retriever.info()  # which loads the model
    if "model" in facts["undecided"]:
        raise InputError("this index has not chosen a model yet; add documents first")
    models = [(facts["model"], facts["runtime"], facts["model_kind"])] if facts["model"] else []
    if rerank:
        reranker: Any = CrossEncoderReranker(DEFAULT_RERANKER)
        models.append((DEFAULT_RERANKER, reranker.runtime, reranker.kind))
    note("Compiling the search, for this processor and for any")
    precompile()
    for name, runtime, _ in models:
        print(printable(f"{name}: {runtime}"))
    print(printable(f"Prepared in {folder}."))
    if slow := [name for name, _, kind in models if kind == "torch"]:
        note(f"warning: {slow[0]} is not compiled, so it needs torch and its own files (HF_HOME)")
    return int(bool(slow))


def configure_command(
    index: Index,
    keyword_fallback: Annotated[
        bool, typer.Option(help="While a hosted model is down, search by keywords and do not fail.")
    ],
) -> None:
    """Store a setting for every search of an index.

    Example:
      hybrid-retriever configure --index kb --keyword-fallback
    """
    with open_retriever(index) as retriever:
        retriever.configure(keyword_fallback=keyword_fallback)
    outcome = "fall back to keywords" if keyword_fallback else "fail"
    print(f"Searches {outcome} while a hosted model is down.")
