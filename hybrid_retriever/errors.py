"""The package's own errors. Each message names the cause and, where there is one, the cure."""

from collections.abc import Iterator
from contextlib import contextmanager


class HybridRetrieverError(Exception):
    """Base of every error that this package raises on purpose."""


class InputError(HybridRetrieverError, ValueError):
    """A document, query, filter, file or setting that cannot be used."""


class ModelError(HybridRetrieverError):
    """A model that does not load, returns bad vectors, or is not the one an index was built by."""


class StorageError(HybridRetrieverError):
    """An index that is missing, damaged, too new, read-only, or busy for too long."""


class MissingExtra(InputError, ModuleNotFoundError):
    """Handlers of the package's errors catch it, and so do those of a failed import."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f"this needs {error.name}; add it to this installation with "
            f"pip install 'hybrid-retriever[{extra}]'"
        ) from error
