"""The routes. Each hands its work to a thread."""

import asyncio
import contextvars
import logging
from collections.abc import AsyncIterator, Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from importlib.metadata import version
from importlib.resources import files
from typing import Any, TypeVar

import anyio.to_thread
from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import TypeAdapter
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from hybrid_retriever.backend import LocalBackend
from hybrid_retriever.calls import READING_CALLS
from hybrid_retriever.errors import InputError, ModelError, StorageError
from hybrid_retriever.integrations.mcp import ToolServer
from hybrid_retriever.integrations.serving import remarks_on
from hybrid_retriever.parallel import cores
from hybrid_retriever.plain import is_record, plain
from hybrid_retriever.reader import Reader
from hybrid_retriever.retriever import HybridRetriever
from hybrid_retriever.service import schemas
from hybrid_retriever.service.metrics import ServiceMetrics
from hybrid_retriever.service.middleware import RequestChecks, RequestLog, error_response
from hybrid_retriever.service.scheduler import Scheduler
from hybrid_retriever.service.tokens import Callers
from hybrid_retriever.timing import stage

log = logging.getLogger(__name__)

R = TypeVar("R")

WAITING_THREADS = 32  # for queries that may wait on a network
RELOAD_SECONDS = 1  # of the tokens file
SEE_LOG = "see the service's log"
PAGE = files(__package__).joinpath("page.html").read_bytes()
# The browser lets the page reach only this service, and make no markup from a string.
PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; "
    "connect-src 'self'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": schemas.Refusal, "description": "The request is refused."},
    "5XX": {"model": schemas.Refusal, "description": "Overload, or a fault of the model or disk."},
}


def service_app(
    retriever: HybridRetriever,
    callers: Callers,
    hosts: Collection[str] | None,
    reranker: Any,
    metrics: ServiceMetrics,
    path_prefix: str = "",
    log_requests: RequestLog = "off",
) -> ASGIApp:
    tools = ToolServer(lambda call: call.request_context.request.state.caller.reader, InputError)
    # Stateless, so that each call is checked by its own token. The middleware checks the host.
    mcp = tools.streamable_http_app(stateless_http=True, json_response=True, host="")
    threads = _threads_for(retriever)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(threads + 1))
        anyio.to_thread.current_default_thread_limiter().total_tokens = threads + 1  # MCP's
        reloading = asyncio.create_task(_keep_reloading(callers))
        async with tools.session_manager.run():
            yield
        reloading.cancel()

    app = FastAPI(
        title="hybrid-retriever",
        version=version("hybrid-retriever"),
        lifespan=lifespan,
        docs_url=None,  # these two pages load scripts from a CDN
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        redirect_slashes=False,
        servers=[{"url": path_prefix}] if path_prefix else None,
        responses=ERROR_RESPONSES,
        generate_unique_id_function=lambda route: route.name,
    )
    for name in READING_CALLS:
        _add_reading_route(app, name, reranker)
    _add_writing_routes(app)
    _add_other_routes(app, retriever, metrics)
    app.router.routes += mcp.routes
    for kind in (HTTPException, InputError, ModelError, StorageError):
        app.add_exception_handler(kind, _handle_error)
    app.add_exception_handler(Exception, lambda *_: error_response(500, f"it failed; {SEE_LOG}"))
    schema = app.openapi()  # which the app keeps
    if callers.need_tokens:
        schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        schema["security"] = [{"token": []}]
        schema["paths"]["/health"]["get"]["security"] = []
    paths = {*schema["paths"], "/", "/openapi.json", "/metrics", "/mcp"}
    scheduler = Scheduler(threads)
    return RequestChecks(app, callers, hosts, metrics, paths, scheduler, path_prefix, log_requests)


async def _keep_reloading(callers: Callers) -> None:
    with ThreadPoolExecutor(1) as pool:  # a revocation must not wait behind searches
        while True:
            await asyncio.sleep(RELOAD_SECONDS)
            await _run_in(pool, callers.reload)


def _add_reading_route(app: FastAPI, name: str, reranker: Any) -> None:
    call, body_type = READING_CALLS[name], schemas.body_of(name)
    takes_filter = "filter" in body_type.__annotations__

    def answer(reader: Reader, body: dict[str, Any]) -> Response:
        body = {name: value for name, value in body.items() if value is not None}
        if body.get("rerank"):  # only ever true: a request must not make the service load a model
            if not reranker:
                raise InputError("this service does not rerank; start it with --rerank")
            body["rerank"] = reranker
        remarks = remarks_on(reader, body.get("filter")) if takes_filter else {}
        if (result := getattr(reader, name)(**body)) is None:
            raise HTTPException(404, "there is no document with that id")
        return _json(result if is_record(type(result)) else {call.key or name: result}, **remarks)

    _add_json_route(app, name, call.summary, body_type, schemas.reply_of(name), answer)


def _add_json_route(
    app: FastAPI,
    name: str,
    summary: str,
    body_type: Any,
    reply_type: Any,
    answer: Callable[[Any, Any], Response],
    pool: ThreadPoolExecutor | None = None,
) -> None:
    """FastAPI only describes it, as it would parse the body on the loop, where all callers wait."""
    adapter = TypeAdapter(body_type)

    def parse_and_answer(reader: Reader, body: bytes) -> Response:
        return answer(reader, schemas.parsed(body, adapter))

    async def route(request: Request) -> Response:
        reader = request.state.caller.reader
        return await _run_in(pool, parse_and_answer, reader, await request.body())

    def signature(body: body_type) -> None: ...

    app.add_route(f"/{name}", route, ["POST"])  # the first that matches is taken
    app.post(f"/{name}", name=name, description=summary, response_model=reply_type)(signature)


def _add_writing_routes(app: FastAPI) -> None:
    pool = ThreadPoolExecutor(4)  # searches must not queue behind writes that wait for a lock

    def add(retriever: HybridRetriever, body: schemas.AddBody) -> Response:
        result = retriever.add(body["documents"])
        return _json(result, refused=result.refused) if result.refused else _json(result)

    def delete(retriever: HybridRetriever, body: schemas.DeleteBody) -> Response:
        return _json({"deleted": retriever.delete(**body)})

    summary = "Upsert by id: all or nothing, and durable once it is answered."
    _add_json_route(app, "add", summary, schemas.AddBody, schemas.Added, add, pool)
    summary = "Remove documents by id, or by filter."
    _add_json_route(app, "delete", summary, schemas.DeleteBody, schemas.Deleted, delete, pool)


def _add_other_routes(app: FastAPI, retriever: HybridRetriever, metrics: ServiceMetrics) -> None:
    """Their docstrings go into the schema."""
    monitoring = ThreadPoolExecutor(2)  # its calls must not queue behind searches

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return HTMLResponse(PAGE, headers={"Content-Security-Policy": PAGE_POLICY})

    @app.get("/health")
    @app.api_route("/health", methods=["HEAD", "OPTIONS"], include_in_schema=False)
    async def health() -> schemas.Health:
        """Whether the index can be read. It needs no token, and so tells nothing more."""
        await _run_in(monitoring, len, retriever)
        return schemas.Health(status="ok")

    @app.get("/metrics", include_in_schema=False)
    async def metrics_text() -> Response:
        with suppress(StorageError):  # the other metrics are then needed most
            metrics.documents.set(await _run_in(monitoring, len, retriever))
            metrics.pending.set(await _run_in(monitoring, retriever.pending))
        text = await _run_in(monitoring, generate_latest, metrics.registry)
        return Response(text, media_type=CONTENT_TYPE_LATEST)


def _threads_for(retriever: HybridRetriever) -> int:
    """With a local model, more threads than cores gain nothing, and take the GIL from a sync."""
    is_local = isinstance(retriever.backend, LocalBackend)
    if is_local and retriever.info()["model_kind"] in (None, "compiled", "torch"):
        return cores() + 1
    return WAITING_THREADS


async def _run_in(pool: ThreadPoolExecutor | None, call: Callable[..., R], *arguments: Any) -> R:
    run = contextvars.copy_context().run  # the context has the request's timing
    return await asyncio.get_running_loop().run_in_executor(pool, run, call, *arguments)


@stage("json")
def _json(result: Any, **remarks: Any) -> Response:
    content = to_json(remarks | plain(result), inf_nan_mode="null")
    return Response(content, media_type="application/json")


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return error_response(error.status_code, error.detail, error.headers)
    if isinstance(error, InputError):
        return error_response(422, str(error))
    log.error("%s failed: %s", request.url.path, error)  # it may name paths, or others' documents
    if isinstance(error, ModelError):
        return error_response(502, f"the model failed or cannot be reached; {SEE_LOG}")
    return error_response(503, f"the index is busy or cannot be used; {SEE_LOG}")
