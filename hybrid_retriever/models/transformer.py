"""A sentence-transformers model as an encoder."""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
from tokenizers import Tokenizer

from hybrid_retriever.documents import Array
from hybrid_retriever.models.base import (
    FLOAT16_NOISE,
    FLOAT32_NOISE,
    PROBE,
    ROLES,
    BaseEncoder,
    Verify,
)
from hybrid_retriever.models.loading import is_saved_classifier, name_of
from hybrid_retriever.models.local import CALIBRATION_TEXTS, CHECK_TEXTS, LocalModel, Samples
from hybrid_retriever.models.session import Input
from hybrid_retriever.models.token_counting import count_by_file, token_counter
from hybrid_retriever.parallel import cached_property
from hybrid_retriever.settings import DEFAULT_MODEL, Signature
from hybrid_retriever.text.language_detection import languages_known
from hybrid_retriever.text.tokens import cautious_tokens

# E5 models were trained with these prompts, but their configurations do not list them.
E5 = re.compile(r"(?<![a-z0-9])e5-(small|base|large)(?!-instruct)", re.IGNORECASE)
E5_PROMPTS = {"query": "query: ", "document": "passage: "}
PROMPT_NAMES = {"query": ["query"], "document": ["document", "passage", "corpus"]}
REPEATED_MARK = re.compile(r"([^\w\s]|_)(?: *+\1){2,}")  # as in a rule, or a leader of dots


def settings_of(model: Any) -> dict[str, Any]:
    """What a loaded model is set to, as the overrides that make its name load the same."""
    prompts = {
        role: next(filter(None, map(model.prompts.get, names)), "")
        for role, names in PROMPT_NAMES.items()
    }
    if not any(prompts.values()):
        prompts = dict.fromkeys(ROLES, model.prompts.get(model.default_prompt_name) or "")
    origin = f"{name_of(model)} {model.model_card_data.base_model}"
    if E5.search(origin) and not any(prompts.values()):
        prompts = E5_PROMPTS
    window = model.max_seq_length
    return {
        "query_prompt": prompts["query"],
        "document_prompt": prompts["document"],
        "truncate_dim": model.truncate_dim and int(model.truncate_dim),
        "window": int(window) if window and window < math.inf else None,
    }


class TransformerEncoder(LocalModel, BaseEncoder):
    """`overrides` are those of `settings_of`."""

    library_class = "SentenceTransformer"

    def __init__(self, source: Any, **overrides: Any) -> None:
        own = {} if isinstance(source, str) else settings_of(source)
        given = {name: value for name, value in overrides.items() if value is not None}
        super().__init__(source, **own | given)
        self.languages, self.unsuitable = self.facts["languages"], self.facts["flaw"]
        if self._tokenizer_json and self._tokenizer_file:
            self.portable_count = partial(count_by_file, self._tokenizer_file)

    def embed(self, texts: Sequence[str], role: str, verify: Verify, keep: Any) -> Array:
        verify()
        return self._normalised(self._run(texts, role=role), len(texts))

    def encode_queries(self, texts: Sequence[str]) -> Array:
        return self._run(self.without_layout(texts, "query"), role="query")

    def encode_documents(self, texts: Sequence[str]) -> Array:
        return self._run(self.without_layout(texts, "document"), role="document")

    def without_layout(self, texts: Sequence[str], role: str) -> Sequence[str]:
        prompt = self.facts["prompts"][role]
        # The default model was measured to need no line breaks. "fast" ranks worse without them.
        line_break = " " if self.name == DEFAULT_MODEL else "\n"
        return [_without_layout(text.removeprefix(prompt), line_break) or text for text in texts]

    @property
    def signature(self) -> Signature:
        return cast(Signature, self.facts["signature"])

    @cached_property
    def max_tokens(self) -> int:
        special = self._tokenizer.num_special_tokens_to_add(False) if self._tokenizer else 2
        prompt = self.count_tokens(self.facts["prompts"]["document"])
        return int(self.facts["window"] - special - prompt)

    def count_tokens(self, text: str) -> int:
        return self._count(text)

    @cached_property
    def _count(self) -> Callable[[str], int]:
        return token_counter(self._tokenizer) if self._tokenizer else cautious_tokens

    @cached_property
    def _tokenizer(self) -> Any:
        return self._tokenizer_json and Tokenizer.from_str(self._tokenizer_json)

    def _add_facts(self, model: Any) -> None:
        settings = settings_of(model) | self.overrides
        self.facts["prompts"] = {role: settings[f"{role}_prompt"] for role in ROLES}
        self.facts["truncate_dim"] = settings["truncate_dim"]
        self.facts["languages"] = languages_known(self._is_one_token)
        texts = [PROBE, *CHECK_TEXTS[:2]]
        vectors = {role: self._run_original(model, texts, role=role) for role in ROLES}
        self.facts["flaw"] = self._prompt_problem() or _model_problem(model, vectors["document"])
        self.facts["signature"] = Signature(
            vectors={role: _rounded_unit(vectors[role][0]) for role in ROLES},
            noise=FLOAT32_NOISE if str(model.dtype) == "torch.float32" else FLOAT16_NOISE,
            settings={
                "query_prompt": settings["query_prompt"],
                "document_prompt": settings["document_prompt"],
                "dimension": vectors["document"].shape[1],
                "window": self.facts["window"],
            },
        )

    def _prompt_problem(self) -> str | None:
        window = self.facts["window"]
        longest = max(map(self.count_tokens, self.facts["prompts"].values()))
        if 2 * longest <= window:
            return None
        return f"reads {window} tokens, and a prompt takes {longest} of them; shorten the prompt"

    def _is_one_token(self, word: str) -> bool:
        if not self._tokenizer:
            return True
        # Some vocabularies hold a word with its leading space, and some give the space a token.
        for spelling in (f" {word}", word):
            ids = self._tokenizer.encode(spelling, add_special_tokens=False).ids
            pieces = [self._tokenizer.decode([id]).strip() for id in ids]
            if len(ids) <= 2 and sum(map(bool, pieces)) == 1:  # an unknown decodes to nothing
                return True
        return False

    def _run(self, texts: Sequence[Input], **options: Any) -> Array:
        vectors = super()._run(self._inputs(texts, **options), **options)
        return vectors[:, : self.facts["truncate_dim"]]

    def _inputs(self, texts: Sequence[Any], **options: Any) -> list[Input]:
        prompt = self.facts["prompts"][options["role"]]
        return [prompt + text.removeprefix(prompt) for text in texts]

    def _run_original(self, model: Any, texts: Sequence[Any], **options: Any) -> Array:
        prompt = self.facts["prompts"][options["role"]]
        encode = model.encode_query if options["role"] == "query" else model.encode_document
        bare = [text.removeprefix(prompt) for text in texts]
        limits = {"truncate_dim": self.facts["truncate_dim"], **self._truncation(model)}
        vectors = encode(bare, prompt=prompt, show_progress_bar=False, **limits)
        return np.asarray(vectors, np.float32)

    def _samples(self, model: Any) -> Samples:
        expected = np.vstack([self._run_original(model, CHECK_TEXTS, role=r) for r in ROLES])
        checks = [text for role in ROLES for text in self._inputs(CHECK_TEXTS, role=role)]

        def worst_cosine_distance(found: Array) -> float:
            found = found[:, : self.facts["truncate_dim"]]
            lengths = np.linalg.norm(found, axis=1) * np.linalg.norm(expected, axis=1)
            return float(1 - ((found * expected).sum(axis=1) / lengths).min())

        calibration = self._inputs(CALIBRATION_TEXTS, role="document")
        return Samples("sentence_embedding", calibration, checks, worst_cosine_distance)


def _without_layout(text: str, line_break: str) -> str:
    """One space for white space and a table's bars, and one mark for three or more of a kind.

    Layout is a tenth of the tokens of real files, and rankings are as good without it.
    """
    lines = REPEATED_MARK.sub(r"\1", text.replace("|", " ")).split("\n")
    return line_break.join(filter(None, (" ".join(line.split()) for line in lines)))


def _rounded_unit(vector: Array) -> list[float]:
    unit = vector.astype(np.float64) / (np.linalg.norm(vector) or 1)
    return list(unit.round(5).tolist())


def _model_problem(model: Any, documents: Array) -> str | None:
    """Why an index of its unit vectors would not rank as the model was meant to."""
    if is_saved_classifier(model) and model.config.num_labels == 1:
        return "is a reranker, and was not trained to give vectors; pass it as rerank= instead"
    similarity = model.similarity_fn_name
    is_normalised = np.allclose(np.linalg.norm(documents, axis=1), 1, atol=0.01)
    if similarity == "cosine" or (similarity in ("dot", "euclidean") and is_normalised):
        return None
    return (
        f"ranks by {similarity!r} similarity, and an index by cosine, which gives another order; "
        'choose another model, or load it with similarity_fn_name="cosine" and pass that in'
    )
