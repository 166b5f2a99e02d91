"""When two spellings name the same key, or the same column."""

import functools


@functools.lru_cache(1024)
def folded(key: str) -> str:
    """`Tenant ID`, `tenant-id` and `tenant_id` are one."""
    return "_".join(key.casefold().replace("-", " ").split())
