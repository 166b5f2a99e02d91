"""Checks the host, token, load and body of every request, including those of MCP."""

import asyncio
import json
import logging
import math
import re
import secrets
import time
from collections.abc import Collection, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hybrid_retriever.service.metrics import ServiceMetrics
from hybrid_retriever.service.scheduler import Scheduler
from hybrid_retriever.service.tokens import Caller, Callers
from hybrid_retriever.timing import stage_seconds

log = logging.getLogger(__name__)
request_log = logging.getLogger("hybrid_retriever.requests")

RequestLog = Literal["off", "on", "text"]

BODY_BYTES, ADD_BYTES = 1_000_000, 16_000_000
BODY_SECONDS = 30  # so that a stalled client does not hold a slot
ERROR_CHARACTERS = 1_000
LOGGED_BYTES = 4_000  # of a body
REQUEST_ID = re.compile(r"[!-~]{1,128}")
PUBLIC = ("/", "/health", "/openapi.json")  # they reveal nothing of the index
WRITES = ("/add", "/delete")
LOOPBACK = ("localhost", "127.0.0.1", "::1")
AUTHORITY = re.compile(r"(?:https?://)?(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d+)?")
# Proxies, tunnels and CDNs add these to name themselves, the client or the original request.
PROXY_HEADER = re.compile(
    r"forwarded|proxy|^via$|^cdn-loop$|(client|connecting|real|remote|user)[-_]?(ip|addr)"
    r"|^(x[-_](original|envoy|amzn|azure|arr|varnish)|cf|cloudfront|ngrok|tailscale)"
)


@dataclass
class RequestChecks:
    app: ASGIApp
    callers: Callers
    hosts: Collection[str] | None  # that it answers to beside its own address, or None for any
    metrics: ServiceMetrics
    paths: Collection[str]
    scheduler: Scheduler
    path_prefix: str
    log_requests: RequestLog

    def __post_init__(self) -> None:
        self._names = {*LOOPBACK, *map(str.lower, self.hosts or ())}
        self.metrics.open_requests.set_function(lambda: self.scheduler.open)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        # A proxy may or may not have removed the prefix.
        scope["path"] = "/" + scope["path"].removeprefix(f"{self.path_prefix}/").strip("/")
        path = scope["path"] if scope["path"] in self.paths else "other"
        headers, state = Headers(scope=scope), scope.setdefault("state", {})
        given_id = headers.get("x-request-id", "")
        id = given_id if REQUEST_ID.fullmatch(given_id) else secrets.token_hex(8)
        started, status = time.perf_counter(), 0
        stages: dict[str, float] = {}
        stage_seconds.set(stages)

        async def send_recorded(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", id.encode())]
            await send(message)

        try:
            await self._check_and_forward(scope, headers, receive, send_recorded)
        except HTTPException as error:
            response = error_response(error.status_code, error.detail, error.headers)
            await response(scope, receive, send_recorded)
        except Exception as error:  # the app has answered it
            log.error("%s failed: %r", path, error, exc_info=True)
        seconds = time.perf_counter() - started
        self.metrics.record(path, status, seconds, stages)
        if self.log_requests != "off":
            facts = {"id": id, "method": scope["method"], "path": path, "status": status}
            _log_request(facts | {"ms": round(1000 * seconds, 1)}, state)
        return None

    async def _check_and_forward(
        self, scope: Scope, headers: Headers, receive: Receive, send: Send
    ) -> None:
        path = scope["path"]
        self._check_site(scope, headers)
        if path in PUBLIC:  # it answers even under overload
            return await self.app(scope, receive, send)
        caller = scope["state"]["caller"] = self._caller(headers, path)
        if scope["method"] != "POST":
            if path == "/mcp":  # a GET would open a stream that never ends, and says nothing
                raise HTTPException(405, "Method Not Allowed", {"Allow": "POST"})
            return await self.app(scope, receive, send)
        # A page of another site can post a form or plain text, but no JSON without our consent.
        media_type = headers.get("content-type", "").partition(";")[0]
        if media_type.strip().lower() != "application/json":
            raise HTTPException(415, "send JSON, with Content-Type: application/json")
        most = ADD_BYTES if path == "/add" else BODY_BYTES
        if (size := int(headers.get("content-length", most))) > most:
            raise _too_large(most)
        places = max(1, math.ceil(size / BODY_BYTES))  # so the queue is bounded in bytes too
        with self.scheduler.place(caller.name, len(self.callers) < 2, places):
            body = await _read_body(receive, most, self.scheduler.turn_to_upload(caller.name, size))
            if self.log_requests == "text":
                scope["state"]["body"] = body[:LOGGED_BYTES].decode(errors="replace")
            wake = scope["state"].get("wake") or asyncio.Event()  # set if the connection is lost
            async with (
                self.scheduler.turn_to_write(caller.name)
                if path in WRITES
                else self.scheduler.turn(caller.name, wake)
            ):
                return await self.app(scope, _replaying(body, receive), send)

    def _check_site(self, scope: Scope, headers: Headers) -> None:
        """Stop DNS rebinding and cross-site requests, and proxies in front of an open service."""
        own_address, needs_host = (scope.get("server") or LOOPBACK)[0], scope["path"] != "/health"
        if not self.callers.need_tokens and _is_proxied(scope, headers):
            message = "behind a proxy, or for HTTP/1.0, this service needs tokens; see --tokens"
            raise HTTPException(403, message)
        host = _host_name(headers.get("host", ""))
        known = {host} if self.hosts is None else {own_address, *self._names}
        # A load balancer's health check may name no host. A browser always names one.
        if (needs_host or headers.get("host")) and (not host or host not in known):
            raise HTTPException(421, "this Host is not served; see --allow-host")
        if "origin" in headers and _host_name(headers["origin"]) not in known:
            raise HTTPException(403, "pages of other sites may not call this service")

    def _caller(self, headers: Headers, path: str) -> Caller:
        caller = self.callers.identify(headers.get("authorization", ""))
        if caller is None:
            challenge = {"WWW-Authenticate": "Bearer"}
            raise HTTPException(401, "send a valid token: Authorization: Bearer TOKEN", challenge)
        if path in WRITES and not caller.may_write:
            token = ', and a token with "write": true' if self.callers.need_tokens else ""
            raise HTTPException(403, f"writing needs --writable{token}")
        if path == "/metrics" and caller.is_scoped:
            raise HTTPException(403, "metrics cover all callers, so they need an unscoped token")
        return caller


def error_response(status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    body = json.dumps({"error": message[:ERROR_CHARACTERS]})  # ASCII, whatever the message quotes
    return Response(body, status, headers, "application/json")


def _log_request(facts: dict[str, Any], state: Mapping[str, Any]) -> None:
    now = datetime.now(UTC).isoformat(timespec="milliseconds")
    line = {"time": now, "caller": state["caller"].name if "caller" in state else None, **facts}
    request_log.info("%s", json.dumps(line | ({"body": state["body"]} if "body" in state else {})))


def _is_proxied(scope: Scope, headers: Headers) -> bool:
    """nginx adds no header by default, but it speaks HTTP/1.0, which otherwise only probes do."""
    is_old = scope["http_version"] == "1.0" and scope["path"] != "/health"
    return is_old or any(map(PROXY_HEADER.search, headers))


def _host_name(authority: str) -> str:
    match = AUTHORITY.fullmatch(authority.lower())
    return (match[1] or match[2]) if match else ""


async def _read_body(receive: Receive, most: int, turn: AbstractAsyncContextManager[None]) -> bytes:
    body = bytearray()
    message: Message = {"more_body": True}
    try:
        async with asyncio.timeout(BODY_SECONDS), turn:
            while message.get("more_body") and len(body) <= most:
                message = await receive()
                body += message.get("body", b"")
    except TimeoutError:
        raise HTTPException(408, f"the body took over {BODY_SECONDS} s to arrive") from None
    if len(body) > most:
        raise _too_large(most)
    if message["type"] == "http.disconnect":
        raise HTTPException(400, "the body was cut short")
    return bytes(body)


def _too_large(most: int) -> HTTPException:
    return HTTPException(413, f"the body is over the limit of {most:,} bytes")


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
