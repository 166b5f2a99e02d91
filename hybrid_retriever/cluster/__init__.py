"""The same index, sharded on Ray."""

from importlib.util import find_spec

if find_spec("ray") is None:
    raise ImportError('ClusterRetriever needs Ray: pip install "hybrid-retriever[cluster]"')

from hybrid_retriever.cluster.retriever import ClusterRetriever

__all__ = ["ClusterRetriever"]
