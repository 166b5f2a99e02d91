"""What is said when an optional dependency is missing."""

from collections.abc import Iterator
from contextlib import contextmanager

from hybrid_retriever.errors import InputError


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
