"""HTTP through httptools, which serves a tenth more than h11, but takes headers of any size."""

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

HEADER_BYTES = 65_536


class LimitedHeaders(HttpToolsProtocol):
    """Headers and trailers are read before any token is asked for."""

    _bytes_held = 0  # since the parser last handed anything on

    def data_received(self, data: bytes | memoryview) -> None:
        self._bytes_held += len(data)
        super().data_received(data)
        if self._bytes_held > HEADER_BYTES:
            self.transport.close()

    def on_headers_complete(self) -> None:
        self._bytes_held = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._bytes_held = 0
        super().on_body(body)
