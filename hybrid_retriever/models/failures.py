"""Tells a model that cannot be compiled from a bad moment to compile it."""

import re
from pathlib import Path

# torch and ONNX Runtime report these as they do any other error.
SHORTAGE = re.compile(r"allocat|bad_alloc|out of memory|not enough memory|no space", re.IGNORECASE)


def is_shortage(error: BaseException) -> bool:
    """Whether memory, disk or the like ran out, which says nothing about the model."""
    if isinstance(error, MemoryError | OSError) or SHORTAGE.search(str(error)):
        return True
    cause = error.__cause__ or error.__context__
    return cause is not None and is_shortage(cause)


def is_lasting(error: Exception, record: Path) -> bool:
    """Whether `error` is no shortage, and ended the last attempt too. `record` remembers that."""
    if is_shortage(error):
        return False
    kind = type(error).__name__
    is_repeat = record.exists() and record.read_text("utf-8") == kind
    record.write_text(kind, "utf-8")
    return is_repeat


def summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line:.200}".removesuffix(": ")
