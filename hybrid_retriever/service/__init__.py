"""An index over HTTP: JSON for programs, MCP for agents, and metrics for Prometheus."""

from hybrid_retriever.errors import needs_extra

with needs_extra("serve"):
    from hybrid_retriever.service.server import serve

__all__ = ["serve"]
