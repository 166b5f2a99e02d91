"""BM25 and FAISS, merged by Reciprocal Rank Fusion: retrieval for RAG pipelines."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hybrid_retriever.context.sources import Context as Context
    from hybrid_retriever.dense.index import DenseIndex as DenseIndex
    from hybrid_retriever.documents import Document as Document
    from hybrid_retriever.documents import Hit as Hit
    from hybrid_retriever.documents import RankedList as RankedList
    from hybrid_retriever.errors import HybridRetrieverError as HybridRetrieverError
    from hybrid_retriever.evaluation.evaluator import evaluate as evaluate
    from hybrid_retriever.evaluation.tuning import tune as tune
    from hybrid_retriever.fusion import reciprocal_rank_fusion as reciprocal_rank_fusion
    from hybrid_retriever.models.encoders import Encoder as Encoder
    from hybrid_retriever.reader import Scope as Scope
    from hybrid_retriever.retriever import HybridRetriever as HybridRetriever
    from hybrid_retriever.sparse.index import BM25Index as BM25Index

# Each name loads on first use, which keeps the import itself light.
_HOMES = {
    "BM25Index": "sparse.index",
    "Context": "context.sources",
    "DenseIndex": "dense.index",
    "Document": "documents",
    "Encoder": "models.encoders",
    "Hit": "documents",
    "HybridRetriever": "retriever",
    "HybridRetrieverError": "errors",
    "RankedList": "documents",
    "Scope": "reader",
    "evaluate": "evaluation.evaluator",
    "reciprocal_rank_fusion": "fusion",
    "tune": "evaluation.tuning",
}

if not TYPE_CHECKING:
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
