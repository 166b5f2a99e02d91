"""A sentence-transformers model as an `Encoder`."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from hybrid_retriever.caching import cached_property
from hybrid_retriever.documents import Array
from hybrid_retriever.runtime import samples
from hybrid_retriever.runtime.models import Model
from hybrid_retriever.runtime.session import Input
from hybrid_retriever.text.languages import languages_known
from hybrid_retriever.text.tokens import estimate_tokens

# E5 models were trained with these prompts, but their configurations do not list them.
E5 = re.compile(r"(?<![a-z0-9])e5-(small|base|large)(?!-instruct)", re.IGNORECASE)
E5_PROMPTS = {"query": "query: ", "document": "passage: "}
PROMPT_NAMES = {"query": ["query"], "document": ["document", "passage", "corpus"]}


class TransformerEncoder(Model):
    library_class = "SentenceTransformer"

    def encode_queries(self, texts: Sequence[str]) -> Array:
        return self._run(texts, role="query")

    def encode_documents(self, texts: Sequence[str]) -> Array:
        return self._run(texts, role="document")

    @property
    def languages(self) -> list[str]:
        return list(self.facts["languages"])

    @cached_property
    def max_tokens(self) -> int:
        """What the window leaves for a passage, beside the prompt and the special tokens."""
        special = self._tokenizer.num_special_tokens_to_add(False) if self._tokenizer else 2
        prompt = self.count_tokens(self.facts["prompts"]["document"])
        return int(self.facts["window"] - special - prompt)

    def count_tokens(self, text: str) -> int:
        if not self._tokenizer:
            return estimate_tokens(text)
        return len(self._tokenizer.encode(text, add_special_tokens=False))

    @cached_property
    def _tokenizer(self) -> Any:
        return self._tokenizer_json and Tokenizer.from_str(self._tokenizer_json)

    def _describe(self) -> dict[str, Any]:
        listed = self._original.prompts
        default = listed.get(self._original.default_prompt_name, "")
        prompts = {
            role: next((listed[name] for name in names if listed.get(name)), default)
            for role, names in PROMPT_NAMES.items()
        }
        origin = f"{self.name} {self._original.model_card_data.base_model}"
        if E5.search(origin) and not any(prompts.values()):
            prompts = E5_PROMPTS
        return {"prompts": prompts, "languages": languages_known(self._is_one_token)}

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

    def _inputs(self, texts: Sequence[Any], **options: Any) -> list[Input]:
        prompt = self.facts["prompts"][options["role"]]
        return [prompt + text.removeprefix(prompt) for text in texts]

    def _run_original(self, model: Any, texts: Sequence[Any], **options: Any) -> Array:
        prompt = self.facts["prompts"][options["role"]]
        encode = model.encode_query if options["role"] == "query" else model.encode_document
        bare = [text.removeprefix(prompt) for text in texts]
        return np.asarray(encode(bare, prompt=prompt, show_progress_bar=False), np.float32)

    def _write_graph(self, model: Any, file: Path) -> str | None:
        from hybrid_retriever.runtime.compiler import compile_model

        roles = list(PROMPT_NAMES)
        expected = np.vstack([self._run_original(model, samples.CHECKS, role=r) for r in roles])
        checks = [text for role in roles for text in self._inputs(samples.CHECKS, role=role)]

        def worst_cosine_distance(found: Array) -> float:
            lengths = np.linalg.norm(found, axis=1) * np.linalg.norm(expected, axis=1)
            return float(1 - ((found * expected).sum(axis=1) / lengths).min())

        return compile_model(
            model,
            "sentence_embedding",
            self._truncating_tokenizer(),
            self._inputs(samples.CALIBRATION, role="document"),
            checks,
            worst_cosine_distance,
            file,
        )
