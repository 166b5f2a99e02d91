"""The same index, sharded on Ray."""

from hybrid_retriever.errors import needs_extra

with needs_extra("cluster"):
    from hybrid_retriever.cluster.retriever import ClusterRetriever

__all__ = ["ClusterRetriever"]
