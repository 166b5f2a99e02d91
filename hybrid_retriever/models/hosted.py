"""Models behind the OpenAI-compatible server that the environment names.

A server may put another model behind a name at any moment. So each request for vectors also holds
the probe by which an index recognises its model, and a reply counts only if that vector is right.
"""

import ipaddress
import os
import socket
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from hybrid_retriever.documents import Array
from hybrid_retriever.errors import EndpointDown, InputError, ModelError, needs_extra
from hybrid_retriever.models.base import (
    PROBE,
    ROLES,
    WINDOW,
    BaseEncoder,
    Keep,
    Verify,
    signature_of,
)
from hybrid_retriever.settings import Signature
from hybrid_retriever.text.tokens import cautious_tokens

PREFIX = "openai:"  # of a hosted model's name
ADDRESS, KEY = "OPENAI_BASE_URL", "OPENAI_API_KEY"
NO_KEY = "no-key"  # the client insists on one, and a server such as Ollama ignores it
CONNECT_SECONDS = 5
RETRIED_STATUSES = (408, 409, 429)  # and those from 500

SPECIAL_TOKENS = 2
REQUEST_TEXTS = 31  # 32 with the probe. OpenAI takes 2,048, and other servers far fewer.
REQUESTS_AT_ONCE = 8
# Seconds for one try, and retries. A server on a CPU may work through all eight requests in turn.
SEARCH_LIMITS, WRITE_LIMITS = (10.0, 1), (300.0, 6)
BLANK = "."  # the API refuses an empty input


class HostedEncoder(BaseEncoder):
    kind, runtime = "hosted", "an OpenAI-compatible server"

    def __init__(self, name: str, **overrides: Any) -> None:
        self.name, self.source, self.overrides = name, name, overrides
        self._prompts: dict[str, str] = {r: overrides.get(f"{r}_prompt", "") for r in ROLES}
        self._clients: dict[tuple[int, bool], Any] = {}
        if 2 * max(map(_most_tokens, self._prompts.values())) > WINDOW:
            raise InputError(f"a prompt takes over half of the {WINDOW} tokens; shorten it")

    @property
    def max_tokens(self) -> int:
        return WINDOW - SPECIAL_TOKENS - cautious_tokens(self._prompts["document"])

    @property
    def signature(self) -> Signature:
        """Of the model that the server has now."""
        vectors = self._request([self._prompts[role] + PROBE for role in ROLES], is_search=False)
        prompts = {f"{role}_prompt": prompt for role, prompt in self._prompts.items()}
        return signature_of(dict(zip(ROLES, vectors, strict=True)), **prompts)

    def embed(self, texts: Sequence[str], role: str, verify: Verify, keep: Keep | None) -> Array:
        prompt, probe = self._prompts[role], self._prompts["document"] + PROBE
        inputs = [_truncated(prompt + text.removeprefix(prompt)) for text in texts]
        firsts = range(0, len(inputs), REQUEST_TEXTS)
        is_search = keep is None and len(firsts) == 1

        def fetch(first: int) -> Array:
            vectors = self._request([*inputs[first : first + REQUEST_TEXTS], probe], is_search)
            verify(signature_of({"document": vectors[-1]}))
            if keep:
                keep(first, vectors[:-1])
            return vectors[:-1]

        return fetch(0) if len(firsts) == 1 else np.vstack(_concurrently(fetch, firsts))

    def _request(self, inputs: list[str], is_search: bool) -> Array:
        client, model = self._client(is_search), self.name.removeprefix(PREFIX)
        with translated_errors(self.name):
            reply = client.embeddings.create(model=model, input=inputs)
            by_index = {each.index: each.embedding for each in reply.data}
        if len(reply.data) != len(inputs) or by_index.keys() != set(range(len(inputs))):
            raise ModelError(f"{self.name!r} did not give one numbered vector for each text")
        return self._normalised([by_index[index] for index in range(len(inputs))], len(inputs))

    def _client(self, is_search: bool) -> Any:
        key = os.getpid(), is_search  # a forked child must not share its parent's connections
        if key not in self._clients:
            limits = SEARCH_LIMITS if is_search else WRITE_LIMITS
            self._clients.setdefault(key, connect(*limits, is_search=is_search))
        return self._clients[key]


def _concurrently(fetch: Callable[[int], Array], firsts: Sequence[int]) -> list[Array]:
    """After a failure no request begins, and those that are under way finish."""
    has_failed = threading.Event()

    def unless_failed(first: int) -> Array:
        if has_failed.is_set():
            return np.empty(0)
        try:
            return fetch(first)
        except BaseException:
            has_failed.set()
            raise

    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        return list(pool.map(unless_failed, firsts))


def _truncated(text: str) -> str:
    """Passages fit already. A longer query is cut, as a local model would cut it."""
    room = WINDOW - SPECIAL_TOKENS
    while (tokens := _most_tokens(text)) > WINDOW:
        text = text[: len(text) * room // tokens]
    return text if text.strip() else BLANK


def _most_tokens(text: str) -> int:
    """A short text is counted in bytes, which spares a search the loading of a tokenizer."""
    size = len(text.encode())
    return size if 2 * size <= WINDOW else cautious_tokens(text)


def connect(timeout: float, retries: int, *, is_search: bool = False) -> Any:
    """An OpenAI client. For a search, it gives up on a server that asks it to wait over a second.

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
        raise ModelError(f"{KEY} holds a character that no key has; set it again")
    address = os.environ[ADDRESS].strip()
    options: dict[str, Any] = {
        "event_hooks": {"response": [_refuse_long_wait] if is_search else []}
    }
    if _is_loopback(urlsplit(address).hostname or ""):
        # Text for this machine must not go to HTTP_PROXY. SSL_CERT_FILE still counts.
        options |= {"trust_env": False, "verify": ssl.create_default_context()}
    connections = openai.DefaultHttpxClient(**options)
    client = openai.OpenAI(
        base_url=address,
        api_key=_key(),
        timeout=openai.Timeout(timeout, connect=min(timeout, CONNECT_SECONDS)),
        max_retries=retries,
        http_client=connections,
    )
    weakref.finalize(client, connections.close)
    return client


@contextmanager
def translated_errors(model: str) -> Iterator[None]:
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
        kind = EndpointDown if status in RETRIED_STATUSES or status >= 500 else ModelError
        reason = f"check {KEY}" if status in (401, 403) else _reason(error.body)
        raise kind(f"{who} answered with status {status}: {reason}") from None
    except (openai.OpenAIError, ValueError, TypeError, AttributeError):  # as the client parses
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


def _refuse_long_wait(response: Any) -> None:
    """The client would wait for up to two minutes, unless this header forbids it."""
    if response.headers.get("retry-after", "0") not in ("0", "1"):
        response.headers["x-should-retry"] = "false"
