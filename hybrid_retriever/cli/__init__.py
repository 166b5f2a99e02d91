"""The `hybrid-retriever` command."""

from hybrid_retriever.cli.app import main, run

__all__ = ["main", "run"]
