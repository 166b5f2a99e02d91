"""Bounds what a client can make the service hold: connections, headers and unread answers."""

import asyncio
import os
from collections import Counter
from collections.abc import Mapping
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

HEADER_BYTES = 65_536
UNREAD_BYTES = 256_000_000  # of all answers together
STALL_SECONDS = 30  # between two looks at a client that should be sending or reading
MOST_PIPELINED = 16
OPEN_FILES = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else 512
MOST_CONNECTIONS = min(4096, OPEN_FILES * 3 // 4)  # the index needs files too


class LimitedConnection(HttpToolsProtocol):
    """httptools serves a tenth more than h11, but has no limits, and misreads an `Upgrade`."""

    _bytes_held = 0  # since the end of the headers, or the last part of the body
    _requests = _answer_bytes = 0
    _is_pipeline_full = False
    _caller = ""  # of the last request, if it had a valid token

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.app, self._last_active = self._answer, self.loop.time()
        self._wake = asyncio.Event()
        self._close_if_stalled(None)
        if len(self.connections) > MOST_CONNECTIONS:
            others: list[Any] = [each for each in self.connections if each is not self]
            _close_oldest({each: 1 for each in others if each.waits_for_client()} or {self: 1})

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._wake.set()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        if self._is_pipeline_full:
            return
        self._unset_keepalive_if_required()
        self._bytes_held += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._parse_without_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            if not self._is_pipeline_full:
                self.send_400_response("Invalid HTTP request received.")
        if self._bytes_held > HEADER_BYTES:
            self.transport.abort()

    def on_headers_complete(self) -> None:
        self._bytes_held = 0
        if len(self.pipeline) >= MOST_PIPELINED:  # answer those and close; HTTP allows that
            self._is_pipeline_full, self.cycle.keep_alive = True, False
        if self._is_pipeline_full or self.parser.get_method() == b"CONNECT":
            raise httptools.HttpParserError
        if not self.parser.should_upgrade():
            if b"host" not in dict(self.headers):  # the middleware decides where one is needed
                self.headers.append((b"host", b""))
            self._requests += 1
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._bytes_held = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()
            if (
                not self.pipeline
            ):  # a large body pauses reading, which would hide a client's leaving
                self.flow.resume_reading()

    def pause_writing(self) -> None:
        """Never: each answer goes into the transport's buffer, where it is counted."""

    def unread_bytes(self) -> int:
        """An answer stays in memory whole until its last byte is sent."""
        return self._answer_bytes if self.transport.get_write_buffer_size() else 0

    def waits_for_client(self) -> bool:
        return self.cycle is None or self.cycle.response_complete or self.cycle.more_body

    async def _answer(self, scope: Any, receive: Any, send: Any) -> None:
        async def send_counted(message: Mapping[str, Any]) -> None:
            self._answer_bytes = self.unread_bytes() + len(message.get("body", b""))
            self._caller = getattr(scope["state"].get("caller"), "name", "")
            self._last_active = self.loop.time()
            # uvicorn tells only the last of several pipelined requests that the client has left.
            send.__self__.disconnected |= self.transport.is_closing()
            await send(message)

        # For the scheduler. ASGI's own news of a disconnect would cost a task for each request.
        self._wake = scope["state"]["wake"] = asyncio.Event()
        await self.config.loaded_app(scope, receive, send_counted)
        if self.unread_bytes():
            everyone: set[Any] = self.connections
            unread = {each: size for each in everyone if (size := each.unread_bytes())}
            if sum(unread.values()) > UNREAD_BYTES:
                _close_oldest(unread)

    def _parse_without_upgrade(self, rest: bytes | memoryview) -> None:
        """Java's client offers HTTP/2 in every request, and the parser then skips the body."""
        version = self.parser.get_http_version().encode()
        lines = [b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)]
        lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.data_received(b"\r\n".join([*lines, b"", rest]))

    def _close_if_stalled(self, before: tuple[int, int] | None) -> None:
        """One that has read its answer and sent no more is left to uvicorn's keep-alive."""
        progress = self._requests, self.transport.get_write_buffer_size()
        is_sending = self.waits_for_client() and not self.timeout_keep_alive_task
        if progress == before and (is_sending or self.unread_bytes()):
            self.transport.abort()
        self._timer = self.loop.call_later(STALL_SECONDS, self._close_if_stalled, progress)


def _close_oldest(holdings: Mapping[LimitedConnection, int]) -> None:
    """Free an eighth of what is held by the caller who holds most."""
    by_caller: Counter[str] = Counter()
    for connection, amount in holdings.items():
        by_caller[connection._caller] += amount
    [(caller, held)] = by_caller.most_common(1)
    freed = 0
    for connection in sorted(holdings, key=lambda each: each._last_active):
        if connection._caller == caller and freed < held / 8:
            freed += holdings[connection]
            connection.connections.discard(connection)
            connection.transport.abort()
