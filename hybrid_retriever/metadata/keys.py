"""When two spellings name the same key, or the same column."""

import functools

FILE_KEYS = {"source", "format", "folder"}  # what a reader says of each document's file
OWN = "own_"  # begins the name of a column, or a field of front matter, whose key was taken


@functools.lru_cache(1024)
def folded(key: str) -> str:
    """`Tenant ID`, `tenant-id` and `tenant_id` are one."""
    return "_".join(key.casefold().replace("-", " ").split())
