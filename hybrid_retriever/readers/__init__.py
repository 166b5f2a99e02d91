"""Files to documents."""

from hybrid_retriever.readers.files import ReadOptions
from hybrid_retriever.readers.reading import read

__all__ = ["ReadOptions", "read"]
