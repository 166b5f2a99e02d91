"""The package's own errors. Each message names the cause and, where it can, what to do."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self


class HybridRetrieverError(Exception):
    """Base of every error that this package raises on purpose."""

    in_command = ""  # the message for the command line, where the advice is written differently

    @classmethod
    def with_advice(cls, cause: str, in_python: str, in_command: str) -> Self:
        error = cls(cause + in_python)
        error.in_command = cause + in_command
        return error

    @classmethod
    def needing_reindex(cls, cause: str, option: str) -> Self:
        flag = option.replace("_", "-")
        return cls.with_advice(
            cause, f", or call reindex({option}=...)", f", or run reindex --{flag}"
        )


class InputError(HybridRetrieverError, ValueError):
    """A document, query, filter, file or setting that cannot be used."""


class ModelError(HybridRetrieverError):
    """A model that does not load, returns bad vectors, or is not the one an index was built by."""


class EndpointDown(ModelError):
    """A hosted model that cannot be reached, is overloaded or is too slow. It may come back."""


class PassagesRefused(ModelError):
    """A hosted model refused some passages, and embedded the rest. `documents` maps id to cause."""

    def __init__(self, documents: dict[str, str]) -> None:
        super().__init__(documents)
        self.documents = documents

    def __str__(self) -> str:
        named = ", ".join(f"{id!r:.200}" for id in sorted(self.documents)[:10])
        more = f" and {len(self.documents) - 10:,} more" if len(self.documents) > 10 else ""
        cause = self.documents[min(self.documents)]
        return f"the model refuses text of {named}{more}, which only keywords will find: {cause}"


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
