"""OpenAI's embeddings API on loopback, with its documented limits, and faults on request."""

import base64
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from conftest import WordEncoder

from hybrid_retriever.models.base import PROBE


class EmbeddingsServer(ThreadingHTTPServer):
    """`fault(inputs)` may give (status, headers, body) in place of the vectors, or wait."""

    request_queue_size = 64

    def __init__(self, host="127.0.0.1"):
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.model = WordEncoder()
        self.fault = lambda inputs: None
        self.has_base64 = True
        self.noise = 0.0
        self.edit = lambda request, reply: None  # likewise, and may change a good reply
        self.requests = []  # the inputs of each
        self.billed = []  # texts that were answered
        self.keys = set()
        self.last_headers, self.last_path = {}, ""
        self._random = np.random.default_rng(0)
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()

    def fail_next(self, *faults):
        waiting = list(faults)
        self.fault = lambda inputs: waiting.pop(0) if waiting else None

    def handle_error(self, request, address):
        pass  # a client that timed out has hung up

    def answer(self, request):
        inputs = request["input"]
        self.requests.append(inputs)
        tokens = [len(text.split()) for text in inputs]
        if not (all(inputs) and 0 < len(inputs) <= 2048):
            return error(400, "send 1 to 2048 inputs, none of them empty")
        if max(tokens) > 512 or sum(tokens) > 300_000:
            return error(400, "too many tokens")
        if fault := self.fault(inputs):
            return fault
        vectors = np.array(self.model.encode_queries(inputs))
        vectors *= 1 + self.noise * self._random.standard_normal(vectors.shape)
        as_base64 = self.has_base64 and request.get("encoding_format") == "base64"
        data = [
            {
                "object": "embedding",
                "index": index,
                "embedding": base64.b64encode(row).decode() if as_base64 else row.tolist(),
            }
            for index, row in enumerate(vectors.astype("<f4"))
        ]
        self._random.shuffle(data)
        reply = {"object": "list", "data": data, "model": request["model"]}
        if fault := self.edit(request, reply):
            return fault
        self.billed += [text for text in inputs if not text.endswith(PROBE)]
        return 200, {}, reply


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.keys.add(self.headers["Authorization"])
        self.server.last_headers, self.server.last_path = self.headers, self.path
        is_known = self.path.partition("?")[0] == "/v1/embeddings"
        status, headers, body = self.server.answer(request) if is_known else error(404, "no route")
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        usual = {"Content-Type": "application/json", "Content-Length": len(content)}
        for name, value in (usual | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *message):
        pass


def error(status, message="try again", headers=None):
    """By default it asks for a wait so short that tests do not feel it."""
    return status, headers or {"retry-after-ms": "1"}, {"error": {"message": message}}
