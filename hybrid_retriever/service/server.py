"""Starts the service. The port opens only after the options are checked and the model is loaded."""

import gc
import ipaddress
import logging
import socket
import sys
from collections.abc import Collection
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any, get_args

import uvicorn

from hybrid_retriever import limits
from hybrid_retriever.backend import LocalBackend
from hybrid_retriever.dense.scan import SCANS_UNSKETCHED
from hybrid_retriever.errors import InputError
from hybrid_retriever.retriever import HybridRetriever
from hybrid_retriever.service.app import service_app
from hybrid_retriever.service.background_sync import BackgroundSync
from hybrid_retriever.service.connections import LimitedConnection
from hybrid_retriever.service.metrics import ServiceMetrics
from hybrid_retriever.service.middleware import RequestLog
from hybrid_retriever.service.tokens import Callers

log = logging.getLogger(__name__)

SHUTDOWN_SECONDS = 20  # for open requests to finish
# Longer than a load balancer's, which would otherwise send a request as we close.
KEEP_ALIVE_SECONDS = 620
# A search releases the GIL dozens of times. Beside a busy thread it waits this long each time.
SWITCH_SECONDS = 0.0001


def serve(
    retriever: HybridRetriever,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    tokens: str | Path | None = None,
    allow_hosts: Collection[str] = (),
    writable: bool = False,
    rerank: Any = False,
    sync_every: float | None = None,
    allow_deletes: bool = False,
    path_prefix: str = "",
    log_requests: RequestLog = "off",
) -> None:
    """Serve until SIGINT or SIGTERM. `tokens` is a file, which is watched, or its text.

    `rerank` is what `search` gets as that option, when a request asks for it.
    """
    if not isinstance(retriever, HybridRetriever):
        raise InputError('serve needs a HybridRetriever; to serve a part, give a token a "scope"')
    callers = Callers(retriever, tokens, writable)
    family, address = _resolve(host, limits.whole_number("port", port, 0, 65535))
    is_local = ipaddress.ip_address(address[0]).is_loopback
    if (allow_hosts or not is_local) and not callers.need_tokens:
        raise InputError("other machines could read this index, so it needs tokens; see --tokens")
    # With tokens a page gains nothing by a false name, and a container does not know its own.
    checks_host = is_local or bool(allow_hosts)
    hosts = [host, *limits.texts("allow_hosts", allow_hosts)] if checks_host else None
    limits.refuse_unknown([log_requests], get_args(RequestLog), "log_requests")
    prefix = f"/{path_prefix.strip('/')}".rstrip("/")
    metrics = ServiceMetrics()
    config = uvicorn.Config(
        service_app(retriever, callers, hosts, rerank, metrics, prefix, log_requests),
        http=LimitedConnection,
        ws="none",
        lifespan="on",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )
    _warm_up(retriever, rerank)
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(address, family=family))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        if sync_every is not None:
            if not isinstance(retriever.backend, LocalBackend):
                raise InputError("a cluster has no sources to keep in sync")
            seconds = limits.number("sync_every", sync_every, least=0.1)
            stack.enter_context(BackgroundSync(retriever, seconds, metrics, allow_deletes))
        name = f"[{host}]" if ":" in host else host
        log.info("Ready at http://%s:%d", name, listener.getsockname()[1])
        gc.freeze()  # or each full collection stops all threads to scan the libraries' objects
        stack.callback(gc.unfreeze)
        stack.callback(sys.setswitchinterval, sys.getswitchinterval())
        if callers.need_tokens:
            sys.setswitchinterval(SWITCH_SECONDS)
        uvicorn.Server(config).run([listener])


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, Any]:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError):
        raise InputError(f"{host!r} is not an address of this machine") from None
    return family, address


def _warm_up(retriever: HybridRetriever, rerank: Any) -> None:
    """Load the models, the kernels and the dictionary, with words that are sure to have hits."""
    documents = filter(None, map(retriever.get, islice(retriever.ids(), 10)))
    text = max((each.text[:200] for each in documents), key=len, default="")
    for _ in range(SCANS_UNSKETCHED):
        retriever.search(text)
    with_typos = text.replace(" ", "q ")
    retriever.context(f"{text} {with_typos}", rerank=rerank)
