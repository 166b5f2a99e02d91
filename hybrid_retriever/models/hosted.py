"""A model behind an OpenAI-compatible endpoint, as an `Encoder`.

A server may put another model behind a name at any moment. So each request also holds the fixed
sentence by which an index knows its model, and a reply counts only if that vector is right.
"""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from hybrid_retriever.dense.vectors import unit_vectors
from hybrid_retriever.documents import Array
from hybrid_retriever.errors import InputError, ModelError
from hybrid_retriever.models import endpoint
from hybrid_retriever.models.signature import INT8_NOISE, PROBE
from hybrid_retriever.settings import Signature
from hybrid_retriever.text.tokens import cautious_tokens

# OpenAI takes 2,048 inputs of 8,192 tokens, and 300,000 tokens in all. Others take far fewer.
WINDOW = 512
SPECIAL_TOKENS = 2
REQUEST_TEXTS = 31  # 32 with the probe
REQUESTS_AT_ONCE = 8
# Seconds for one try, and further tries. A server on a CPU may work through all eight in turn.
URGENT, PATIENT = (10.0, 1), (300.0, 6)
BLANK = "."  # the API refuses an empty input

Keep = Callable[[int, Array], object]  # told where a finished request starts, and its vectors


class HostedEncoder:
    runtime = "an OpenAI-compatible server"

    def __init__(self, name: str, query_prompt: str = "", document_prompt: str = "") -> None:
        self.name = name
        self._prompts = {"query": query_prompt, "document": document_prompt}
        self._clients: dict[tuple[int, bool], Any] = {}
        if 2 * max(map(_most_tokens, self._prompts.values())) > WINDOW:
            raise InputError(f"a prompt takes over half of the {WINDOW} tokens; shorten it")

    @property
    def max_tokens(self) -> int:
        return WINDOW - SPECIAL_TOKENS - cautious_tokens(self._prompts["document"])

    @property
    def signature(self) -> Signature:
        """Of the model that the server has now."""
        probes = [prompt + PROBE for prompt in self._prompts.values()]
        vectors = self._request(probes, is_urgent=False).astype(np.float64).round(5).tolist()
        return Signature(
            vectors=dict(zip(self._prompts, vectors, strict=True)),
            noise=INT8_NOISE,  # servers batch and quantise as they please
            settings={f"{role}_prompt": prompt for role, prompt in self._prompts.items()},
        )

    def encode_queries(self, texts: Sequence[str]) -> Array:
        return self.encode(texts, "query")

    def encode_documents(self, texts: Sequence[str]) -> Array:
        return self.encode(texts, "document")

    def encode(
        self,
        texts: Sequence[str],
        role: str,
        check: Callable[[Array], object] = lambda probe: None,
        keep: Keep | None = None,
    ) -> Array:
        """Unit vectors. `check` is given each reply's probe, and raises to refuse that reply."""
        prompt, probe = self._prompts[role], self._prompts["document"] + PROBE
        inputs = [_fitted(prompt + text.removeprefix(prompt)) for text in texts]
        firsts = range(0, len(inputs), REQUEST_TEXTS)
        is_urgent = keep is None and len(firsts) == 1  # a search is waiting

        def fetch(first: int) -> Array:
            vectors = self._request([*inputs[first : first + REQUEST_TEXTS], probe], is_urgent)
            check(vectors[-1])
            if keep:
                keep(first, vectors[:-1])
            return vectors[:-1]

        return fetch(0) if len(firsts) == 1 else np.vstack(_concurrently(fetch, firsts))

    def _request(self, inputs: list[str], is_urgent: bool) -> Array:
        client, model = self._client(is_urgent), self.name.removeprefix(endpoint.PREFIX)
        with endpoint.asking(self.name):
            reply = client.embeddings.create(model=model, input=inputs)
            by_index = {each.index: each.embedding for each in reply.data}
        if len(reply.data) != len(inputs) or by_index.keys() != set(range(len(inputs))):
            raise ModelError(f"{self.name!r} did not give one numbered vector for each text")
        try:
            ordered = [by_index[index] for index in range(len(inputs))]
            return unit_vectors(f"a vector from {self.name!r}", ordered, None)
        except InputError as error:
            raise ModelError(str(error)) from None

    def _client(self, is_urgent: bool) -> Any:
        key = os.getpid(), is_urgent  # a forked child must not share its parent's connections
        if key not in self._clients:
            patience = URGENT if is_urgent else PATIENT
            self._clients.setdefault(key, endpoint.connect(*patience, is_urgent=is_urgent))
        return self._clients[key]


def _concurrently(fetch: Callable[[int], Array], firsts: Sequence[int]) -> list[Array]:
    """After a failure no request begins, and those that are under way are let finish."""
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


def _fitted(text: str) -> str:
    """Passages fit already. A longer query is cut, as a local model would cut it."""
    room = WINDOW - SPECIAL_TOKENS
    while (tokens := _most_tokens(text)) > WINDOW:
        text = text[: len(text) * room // tokens]
    return text if text.strip() else BLANK


def _most_tokens(text: str) -> int:
    """A short text is counted in bytes, which spares a search the loading of a tokenizer."""
    size = len(text.encode())
    return size if 2 * size <= WINDOW else cautious_tokens(text)
