"""LangChain's `Embeddings` as an index's model."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hybrid_retriever.errors import InputError

if TYPE_CHECKING:
    from langchain_core.embeddings import Embeddings

# Where LangChain's `Embeddings` classes keep what chooses their model, and the vectors' size.
MODEL_FIELDS = (
    *("model", "model_name", "model_id", "model_path", "repo_id", "deployment", "endpoint_name"),
    *("size", "dimensions", "output_dimensionality"),
)


class LangChainEncoder:
    """LangChain `Embeddings` as a retriever's `model`. The index remembers `name`."""

    def __init__(self, embeddings: "Embeddings", name: str | None = None) -> None:
        self.embeddings = embeddings
        self.name = name or name_of(embeddings)
        if not self.name:
            raise InputError(
                f"{type(embeddings).__name__} does not say which model it runs, and an index must "
                'remember that; pass LangChainEncoder(embeddings, name="...") in its place'
            )

    def encode_documents(self, texts: Sequence[str]) -> list[list[float]]:
        return self.embeddings.embed_documents(list(texts))

    def encode_queries(self, texts: Sequence[str]) -> list[list[float]]:
        return [self.embeddings.embed_query(text) for text in texts]


def name_of(embeddings: Any) -> str:
    """The class and its model's fields; empty if it has none."""
    if inner := getattr(embeddings, "underlying_embeddings", None):  # a cache
        return name_of(inner)
    values = {name: getattr(embeddings, name, None) for name in MODEL_FIELDS}
    known = [f"{name}={value}" for name, value in values.items() if isinstance(value, str | int)]
    return f"{type(embeddings).__name__}({', '.join(known)})" if known else ""
