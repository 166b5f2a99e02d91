"""Embeds through an OpenAI-compatible server, and finds out why a request is refused.

A server may put another model behind a name at any moment. So each group of texts ends with the
probe by which an index recognises its model, and its vectors count only if that one is right.

Servers give the same statuses for a bad key, an outage, too many inputs, too long a text and a
text that they dislike. Control requests, which hold only harmless text, tell those apart.
"""

import logging
import secrets
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from hybrid_retriever.documents import Array
from hybrid_retriever.errors import InputError, ModelError
from hybrid_retriever.models.base import (
    PROBE,
    ROLES,
    WINDOW,
    BaseEncoder,
    Keep,
    Outcome,
    TextRefused,
    Verify,
    signature_of,
)
from hybrid_retriever.models.endpoint import PREFIX, Endpoint, RequestRefused
from hybrid_retriever.settings import Signature
from hybrid_retriever.text.tokens import cautious_tokens

log = logging.getLogger(__name__)

SPECIAL_TOKENS = 2
REQUEST_TEXTS = 31  # 32 with the probe. OpenAI takes 2,048, and other servers far fewer.
REQUESTS_AT_ONCE = 8
SMALLEST_WINDOW = 64  # tokens; a text this short is not refused for its length
TRIES_ALONE = 3  # for a text that gets status 500, which may be chance
ONE_TOKEN = "the "  # in any vocabulary
BLANK = "."  # the API refuses an empty input


class EmbedCall(NamedTuple):
    """What the requests for one call of `embed` share."""

    prompt: str
    fields: dict[str, Any]
    is_search: bool


class HostedEncoder(BaseEncoder):
    kind, runtime = "hosted", "an OpenAI-compatible server"

    def __init__(self, name: str, **overrides: Any) -> None:
        self.name, self.source, self.overrides = name, name, overrides
        self._prompts: dict[str, str] = {r: overrides.get(f"{r}_prompt", "") for r in ROLES}
        if 2 * max(map(_most_tokens, self._prompts.values())) > WINDOW:
            raise InputError(f"a prompt takes over half of the {WINDOW} tokens; shorten it")
        fields = {"model": name.removeprefix(PREFIX), **overrides.get("request_fields", {})}
        self._fields = {"document": fields, "query": fields | overrides.get("query_fields", {})}
        self._endpoint, self.portable_count = Endpoint(name), cautious_tokens
        # The server's limits, as far as its refusals have shown them.
        self._most_inputs, self._window = REQUEST_TEXTS + 1, WINDOW
        self._most_accepted = 0

    @property
    def max_tokens(self) -> int:
        return WINDOW - SPECIAL_TOKENS - cautious_tokens(self._prompts["document"])

    @property
    def signature(self) -> Signature:
        """Of the model that the server has now."""
        calls = {role: EmbedCall(self._prompts[role], self._fields[role], False) for role in ROLES}
        vectors = {
            role: _probe_vector(self._embed([call.prompt + PROBE], call)[0])
            for role, call in calls.items()
        }
        prompts = {f"{role}_prompt": prompt for role, prompt in self._prompts.items()}
        return signature_of(vectors, **prompts)

    def embed(self, texts: Sequence[str], role: str, verify: Verify, keep: Keep | None) -> Array:
        """A refused text raises `TextRefused`, but only after `keep` has had all the others."""
        prompt, firsts = self._prompts[role], range(0, len(texts), REQUEST_TEXTS)
        inputs = [_truncated(prompt + text.removeprefix(prompt)) for text in texts]
        call = EmbedCall(prompt, self._fields[role], is_search=keep is None and len(firsts) == 1)
        # The oldest indexes know only the probe's vector as a document.
        probe_role = role if "query_fields" in self.overrides else "document"

        def fetch(first: int) -> list[Outcome]:
            group = [*inputs[first : first + REQUEST_TEXTS], self._prompts[probe_role] + PROBE]
            *outcomes, probe = self._embed(group, call)
            verify(signature_of({probe_role: _probe_vector(probe)}))
            if keep:
                keep(first, outcomes)
            return outcomes

        if len(firsts) > 1 and not self._most_accepted:  # a wrong setting then fails only once
            self._check_server(call)
        groups = [fetch(0)] if len(firsts) == 1 else _concurrently(fetch, firsts)
        return np.array([_vector(outcome) for group in groups for outcome in group])

    def _embed(self, texts: list[str], call: EmbedCall) -> list[Outcome]:
        """Splits the request, and long texts, until the server takes them or one is at fault."""
        parts = [
            _halves(text, call.prompt) if _exceeds(text, call.prompt, self._window) else [text]
            for text in texts
        ]
        if any(len(each) > 1 for each in parts):
            outcomes = iter(self._embed([*chain(*parts)], call))
            return [_mean([*islice(outcomes, len(each))]) for each in parts]
        if len(texts) == 1:
            return [self._embed_alone(texts[0], call)]
        if len(texts) <= self._most_inputs:
            try:
                return list(self._request(texts, call))
            except RequestRefused:
                self._check_server(call)
            if len(texts) > self._most_accepted and self._refuses(_controls(len(texts)), call):
                self._most_inputs = min(self._most_inputs, len(texts) - 1)
        middle = len(texts) // 2
        return self._embed(texts[:middle], call) + self._embed(texts[middle:], call)

    def _embed_alone(self, text: str, call: EmbedCall) -> Outcome:
        for _ in range(TRIES_ALONE):
            try:
                return np.asarray(self._request([text], call)[0])
            except RequestRefused as refusal:
                reason = str(refusal)
                self._check_server(call)
                if not refusal.may_be_chance:
                    break
        if not _exceeds(text, call.prompt, SMALLEST_WINDOW):
            return TextRefused(reason)
        outcomes: list[Outcome] = []
        for half in _halves(text, call.prompt):
            outcomes += self._embed([half], call)
            if isinstance(outcomes[-1], TextRefused):
                return outcomes[-1]
        tokens = cautious_tokens(text.removeprefix(call.prompt))
        if tokens <= self._window and self._refuses([ONE_TOKEN * tokens], call):
            if self._window == WINDOW:
                log.info("%s has a small window, so long passages are sent in parts", self.name)
            self._window = min(self._window, max(SMALLEST_WINDOW, tokens * 3 // 4))
        return _mean(outcomes)

    def _check_server(self, call: EmbedCall) -> None:
        """Raises if the server refuses any text at all, as for a wrong key or in an outage."""
        self._request(_controls(1), call, is_control=True)

    def _refuses(self, texts: list[str], call: EmbedCall) -> bool:
        try:
            self._request(texts, call)
        except RequestRefused:
            self._check_server(call)
            return True
        return False

    def _request(self, texts: list[str], call: EmbedCall, is_control: bool = False) -> Array:
        vectors = self._endpoint.vectors(texts, call.fields, call.is_search, is_control)
        self._most_accepted = max(self._most_accepted, len(texts))
        return vectors


def _controls(count: int) -> list[str]:
    """New each time, so that no gateway answers them from its cache."""
    return [f"{secrets.randbelow(10**9)} {PROBE}" for _ in range(count)]


def _probe_vector(outcome: Outcome) -> Array:
    if isinstance(outcome, TextRefused):  # which is no fault of the texts beside it
        raise ModelError(str(outcome))
    return outcome


def _vector(outcome: Outcome) -> Array:
    if isinstance(outcome, TextRefused):
        raise outcome
    return outcome


def _mean(parts: list[Outcome]) -> Outcome:
    """What stands for a text, given the outcomes of its parts."""
    refusals = [each for each in parts if isinstance(each, TextRefused)]
    if refusals or len(parts) == 1:
        return (refusals or parts)[0]
    total = np.array(parts).sum(axis=0)
    return np.asarray(total / np.linalg.norm(total))


def _exceeds(text: str, prompt: str, window: int) -> bool:
    """All texts fit `WINDOW`, so that needs no count."""
    return window < WINDOW and cautious_tokens(text.removeprefix(prompt)) > window


def _halves(text: str, prompt: str) -> list[str]:
    """Each with the prompt. They part at a space, if one is near the middle."""
    text = text.removeprefix(prompt)
    space = text.rfind(" ", len(text) // 3 + 1, len(text) // 2 + 1)
    middle = space if space > 0 else len(text) // 2
    return [prompt + (half.strip() or BLANK) for half in (text[:middle], text[middle:])]


def _concurrently(fetch: Callable[[int], list[Outcome]], firsts: range) -> list[list[Outcome]]:
    """After a failure no request begins, and those that are under way finish."""
    has_failed = threading.Event()

    def unless_failed(first: int) -> list[Outcome]:
        if has_failed.is_set():
            return []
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
