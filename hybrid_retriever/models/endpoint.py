"""The OpenAI-compatible server that the environment names: its client, retries and errors."""

import base64
import ipaddress
import os
import random
import re
import socket
import time
import weakref
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import numpy as np

from hybrid_retriever.dense.vectors import unit_vectors
from hybrid_retriever.documents import Array
from hybrid_retriever.errors import EndpointDown, InputError, ModelError, needs_extra

PREFIX = "openai:"  # of a hosted model's name
ADDRESS, KEY = "OPENAI_BASE_URL", "OPENAI_API_KEY"
NO_KEY = "no-key"  # the client insists on one, and a server such as Ollama ignores it
CONNECT_SECONDS = 5
RETRIED_STATUSES = {408, 409, 429, *range(500, 600)}
# What a request holds can cause these. Ollama and llama.cpp give 500 for a text that they refuse.
REFUSAL_STATUSES = {400, 403, 406, 413, 415, 422, 424, 451, 500}
ENCODINGS = ("base64", "float", None)  # the quickest first; None leaves the field out
# Seconds for one try, retries, and the longest Retry-After. Ollama gives up loading its model if
# the client hangs up, and a server on a CPU may work through all of a write's requests in turn.
SEARCH_LIMITS, WRITE_LIMITS = (60.0, 1, 1.0), (300.0, 6, 120.0)
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 8.0  # seconds
PATIENT_RETRIES = 14  # their pauses outlast a minute, for a quota or a model that is loading
LOADING = re.compile(r"\bloading\b", re.IGNORECASE)


class RequestRefused(ModelError):
    """A request that the server did not take, perhaps for what it holds."""

    def __init__(self, message: str, may_be_chance: bool = False) -> None:
        super().__init__(message)
        self.may_be_chance = may_be_chance


class Endpoint:
    """Sends single requests for vectors, and waits while the server is busy."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._clients: dict[int, Any] = {}
        self._encodings = list(ENCODINGS)  # the first that the server takes is kept
        self._writes_answered = 0

    def vectors(
        self, texts: list[str], fields: dict[str, Any], is_search: bool, is_control: bool
    ) -> Array:
        """Unit vectors. The text of a control request is harmless, so a 500 for it is an outage."""
        refusals = REFUSAL_STATUSES - {500} if is_control else REFUSAL_STATUSES
        for encoding in (encodings := self._encodings):
            body = {"encoding_format": encoding, **fields, "input": texts}
            try:
                rows = self._rows(body, is_search, refusals)
            except RequestRefused as refusal:
                if refusal.may_be_chance or encoding == encodings[-1]:
                    raise
            else:
                self._encodings = [encoding]
                break
        try:
            return unit_vectors(f"a vector from {self._model!r}", rows, None)
        except InputError as error:  # such as NaN for one text
            raise RequestRefused(str(error)) from None

    def _rows(self, body: dict[str, Any], is_search: bool, refusals: Container[int]) -> list[Any]:
        if (process := os.getpid()) not in self._clients:  # a fork must not share connections
            self._clients.setdefault(process, connect(WRITE_LIMITS[0], retries=0))
        body = {name: value for name, value in body.items() if value is not None}
        with translated_errors(self._model, refusals):
            items = self._post(self._clients[process], body, is_search, refusals)["data"]
            # Some servers leave out a number that is 0, and some number nothing.
            numbers = [item.get("index") or 0 for item in items]
            by_number = dict(zip(numbers, items, strict=True) if any(numbers) else enumerate(items))
            if len(items) != len(body["input"]) or by_number.keys() != set(range(len(items))):
                raise ModelError(f"{self._model!r} did not give one vector for each text")
            return [_decoded(by_number[number]["embedding"]) for number in range(len(items))]

    def _post(self, client: Any, body: Any, is_search: bool, refusals: Container[int]) -> Any:
        import openai

        seconds = (SEARCH_LIMITS if is_search else WRITE_LIMITS)[0]
        options = {"timeout": openai.Timeout(seconds, connect=min(seconds, CONNECT_SECONDS))}
        failures, answered = 0, self._writes_answered
        while True:
            try:
                reply = client.post("/embeddings", body=body, cast_to=object, options=options)
            except (openai.APIConnectionError, openai.APIStatusError) as error:
                status = getattr(error, "status_code", None)
                if status == 429 and not is_search and answered < self._writes_answered:
                    failures, answered = 0, self._writes_answered  # others have used the quota
                pause = None if status in refusals else _pause(error, failures, is_search)
                if pause is None:
                    raise
                failures += 1
                time.sleep(pause)
            else:
                self._writes_answered += not is_search
                return reply


def _pause(error: Any, failures: int, is_search: bool) -> float | None:
    """Seconds until the next try, or None to give up."""
    import openai

    _, retries, longest = SEARCH_LIMITS if is_search else WRITE_LIMITS
    pause: float = min(FIRST_PAUSE * 2**failures, LONGEST_PAUSE) * random.uniform(1, 1.25)
    if isinstance(error, openai.APIStatusError):
        if error.status_code not in RETRIED_STATUSES:
            return None
        if (asked := _retry_after(error.response.headers)) is not None:
            return asked if failures < retries and asked <= longest else None
        if LOADING.search(str(error.body)) or (error.status_code == 429 and not is_search):
            retries = PATIENT_RETRIES
    elif is_search and isinstance(error, openai.APITimeoutError):
        return None
    return pause if failures < retries else None


def _retry_after(headers: Any) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(ValueError):  # absent, or a date
            if (seconds := float(headers.get(name, "")) * unit) > 0:
                return seconds
    return None


def _decoded(embedding: Any) -> Any:
    is_base64 = isinstance(embedding, str)
    return np.frombuffer(base64.b64decode(embedding), "<f4") if is_base64 else embedding


def connect(timeout: float, retries: int) -> Any:
    """An OpenAI client.

    There is no default address: a key that was set for another program, and an index that names
    a hosted model, must not be enough to send text to a paid host.
    """
    with needs_extra("openai"):
        import ssl

        import openai

    if not _host():
        raise ModelError(
            f"a hosted model needs its server's address in {ADDRESS}, such as "
            f"https://api.openai.com/v1 (with {KEY}), or http://localhost:11434/v1 for Ollama"
        )
    if not (_key().isascii() and _key().isprintable()):  # the HTTP library's error would quote it
        raise ModelError(f"{KEY} holds a character that is not valid in a key; set it again")
    address = urlsplit(os.environ[ADDRESS].strip())
    path, query = address.path.rstrip("/").removesuffix("/embeddings"), parse_qsl(address.query)
    # Azure's versioned API reads this header. Unlike the usual one, it would follow a redirect.
    headers = {"api-key": _key()} if "api-version" in dict(query) else {}
    options: dict[str, Any] = {"follow_redirects": not headers}
    if _is_loopback(address.hostname or ""):
        # Text for this machine must not go to HTTP_PROXY. SSL_CERT_FILE still counts.
        options |= {"trust_env": False, "verify": ssl.create_default_context()}
    connections = openai.DefaultHttpxClient(**options)
    client = openai.OpenAI(
        base_url=address._replace(path=path, query="", fragment="").geturl(),
        default_query=dict(query),
        default_headers=headers,
        api_key=_key(),
        timeout=openai.Timeout(timeout, connect=min(timeout, CONNECT_SECONDS)),
        max_retries=retries,
        http_client=connections,
    )
    weakref.finalize(client, connections.close)
    return client


@contextmanager
def translated_errors(model: str, refusals: Container[int] = ()) -> Iterator[None]:
    """Around a client's call. The client's own error is left out, as it may quote the key."""
    import openai

    who = f"the server of {model!r} at {_host()}"
    try:
        yield
    except openai.APITimeoutError:
        raise EndpointDown(f"{who} did not answer in time") from None
    except openai.APIConnectionError:
        raise EndpointDown(f"{who} cannot be reached; start it, or check {ADDRESS}") from None
    except openai.APIStatusError as error:
        status = error.status_code
        reason = f"check {KEY}" if status == 401 else _reason(error.body)
        reason += f"; check {KEY}" if status == 403 else ""
        message = f"{who} answered with status {status}: {reason}"
        if status in refusals:
            raise RequestRefused(message, may_be_chance=status == 500) from None
        raise (EndpointDown if status in RETRIED_STATUSES else ModelError)(message) from None
    except (openai.OpenAIError, ValueError, TypeError, AttributeError, KeyError):  # in parsing
        raise ModelError(f"{who} did not answer as OpenAI's API does; check {ADDRESS}") from None


def _key() -> str:
    return os.environ.get(KEY, "").strip() or NO_KEY


def _host() -> str:
    """Without the rest of the address, which may hold a secret. Empty if it is no web address."""
    try:
        address = urlsplit(os.environ.get(ADDRESS, "").strip())
        port = f":{address.port}" if address.port else ""
    except ValueError:
        return ""
    is_web = address.scheme in ("http", "https")
    return address.hostname + port if is_web and address.hostname else ""


def _is_loopback(host: str) -> bool:
    """In any spelling, such as 127.1 or ::ffff:127.0.0.1. No name server is asked."""
    try:
        number = socket.getaddrinfo(host, None, flags=socket.AI_NUMERICHOST)[0][4][0]
    except (OSError, UnicodeError):
        name = host.rstrip(".").removesuffix(".localdomain")
        return name.endswith(".localhost") or name in ("localhost", socket.gethostname().lower())
    address = ipaddress.ip_address(number)
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


def _reason(body: object) -> str:
    said = body.get("message", body) if isinstance(body, dict) else body
    words = str(said or "no reason given").replace(_key(), "[key]").split()
    return repr(" ".join(words)[:300])
