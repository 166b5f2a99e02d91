"""The OpenAI-compatible server that the environment names: its client, and its errors as ours."""

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from hybrid_retriever.errors import EndpointDown, ModelError, needs_extra

if TYPE_CHECKING:
    from openai import OpenAI

PREFIX = "openai:"  # of a hosted model's name
ADDRESS, KEY = "OPENAI_BASE_URL", "OPENAI_API_KEY"
NO_KEY = "no-key"  # the client insists on one, and a server such as Ollama ignores it
CONNECT_SECONDS = 5
PASSING = (408, 409, 429)  # statuses that the client retries, beside those from 500


def connect(timeout: float, retries: int, *, is_urgent: bool = False) -> "OpenAI":
    """A client. If it `is_urgent`, it gives up on a server that asks it to wait over a second.

    There is no default address: a key that was set for another program, and an index that names
    a hosted model, must not be enough to send text to a paid host.
    """
    with needs_extra("openai"):
        import openai

    if not _host():
        raise ModelError(
            f"a hosted model needs its server's address in {ADDRESS}, such as "
            f"https://api.openai.com/v1 (with {KEY}), or http://localhost:11434/v1 for Ollama"
        )
    if not (_key().isascii() and _key().isprintable()):  # the HTTP library's error would quote it
        raise ModelError(f"{KEY} holds a character that no key has; set it again")
    hooks = {"response": [_refuse_long_wait] if is_urgent else []}
    connections = openai.DefaultHttpxClient(event_hooks=hooks)
    client = openai.OpenAI(
        base_url=os.environ[ADDRESS].strip(),
        api_key=_key(),
        timeout=openai.Timeout(timeout, connect=min(timeout, CONNECT_SECONDS)),
        max_retries=retries,
        http_client=connections,
    )
    weakref.finalize(client, connections.close)
    return client


@contextmanager
def asking(model: str) -> Iterator[None]:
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
        kind = EndpointDown if status in PASSING or status >= 500 else ModelError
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


def _reason(body: object) -> str:
    said = body.get("message", body) if isinstance(body, dict) else body
    words = str(said or "no reason given").replace(_key(), "[key]").split()
    return repr(" ".join(words)[:300])


def _refuse_long_wait(response: Any) -> None:
    """The client would wait for up to two minutes, unless this header forbids it."""
    if response.headers.get("retry-after", "0") not in ("0", "1"):
        response.headers["x-should-retry"] = "false"
