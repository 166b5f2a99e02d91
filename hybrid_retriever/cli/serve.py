"""The `serve` command."""

import logging
import os
import signal
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from hybrid_retriever.cli.options import IndexOption, NoteHandler, open_retriever
from hybrid_retriever.errors import InputError

TOKENS_VARIABLE = "HYBRID_RETRIEVER_TOKENS"


def serve_command(
    index: IndexOption,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="To listen on. Any but loopback needs tokens.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", help="0 takes any free one.")] = 8000,
    tokens: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help='JSON, such as [{"token": "...", "scope": {"tenant": "acme"}}]. '
            f"Or put that in {TOKENS_VARIABLE}.",
        ),
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Answer to this Host, as behind a proxy. Repeatable."),
    ] = None,
    writable: Annotated[bool, typer.Option("--writable", help="Allow /add and /delete.")] = False,
    rerank: Annotated[
        bool, typer.Option("--rerank", help='Load a reranker, for requests with "rerank": true.')
    ] = False,
    sync_every: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Keep the index's sources in sync.")
    ] = None,
) -> None:
    """Serve an index over HTTP: JSON for programs, and MCP for agents.

    It has /search, /context, /get, /explain, /mcp, /health, /metrics and /openapi.json.

    \b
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
            serve(
                retriever,
                host=host,
                port=port,
                tokens=_text_of(tokens),
                allow_hosts=allow_host or (),
                writable=writable,
                rerank=rerank,
                sync_every=sync_every,
            )
    finally:
        signal.signal(signal.SIGTERM, before)


def _text_of(tokens: Path | None) -> str | None:
    if tokens is None:
        return os.environ.get(TOKENS_VARIABLE)
    try:
        return tokens.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{tokens} is not UTF-8; save the tokens in that encoding") from None
