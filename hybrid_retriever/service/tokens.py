"""Who may call the service, and what each caller sees."""

import hashlib
import json
import re
from typing import Any, NamedTuple

from hybrid_retriever.errors import InputError
from hybrid_retriever.integrations.serving import checked_scope
from hybrid_retriever.reader import Reader
from hybrid_retriever.retriever import HybridRetriever

SHORTEST_TOKEN = 16
TOKEN = re.compile(rf"[!-~]{{{SHORTEST_TOKEN},}}")
KEYS = ("token", "scope", "write")


class Caller(NamedTuple):
    reader: Reader
    is_scoped: bool = False
    may_write: bool = False


class Callers:
    """`tokens` is the JSON of a tokens file. With None, anyone is a caller who sees everything."""

    def __init__(self, retriever: HybridRetriever, tokens: str | None, writable: bool) -> None:
        self.need_tokens = tokens is not None
        self._anyone = Caller(retriever, may_write=writable)
        self._by_digest: dict[bytes, Caller] = {}
        for number, entry in enumerate([] if tokens is None else _parse_entries(tokens), 1):
            try:
                self._register(retriever, entry, writable)
            except InputError as error:
                raise InputError(f"token {number}: {error}") from None

    def identify(self, authorization: str) -> Caller | None:
        """Only digests are compared, so the time that this takes reveals nothing of a token."""
        if not self.need_tokens:
            return self._anyone
        scheme, _, token = authorization.partition(" ")
        return self._by_digest.get(_digest(token.strip())) if scheme.lower() == "bearer" else None

    def _register(self, retriever: HybridRetriever, entry: dict[str, Any], writable: bool) -> None:
        if unknown := entry.keys() - KEYS:
            key = min(unknown)
            shown = f" {key!r}" if len(key) < SHORTEST_TOKEN else ""  # it may be a misplaced token
            raise InputError(f"unknown key{shown}; use {', '.join(KEYS)}")
        token, writes = entry.get("token"), entry.get("write", False)
        if not (isinstance(token, str) and TOKEN.fullmatch(token)):
            raise InputError(f'"token" needs {SHORTEST_TOKEN} or more ASCII characters, no spaces')
        if _digest(token) in self._by_digest:
            raise InputError("it is listed twice")
        if not isinstance(writes, bool):
            raise InputError('"write" must be true or false')
        caller = Caller(retriever, may_write=writable and writes)
        if "scope" in entry:  # even if it is null or empty, which is refused
            if writes:
                raise InputError("a token with a scope cannot write, as all scopes share the ids")
            caller = Caller(checked_scope(retriever, entry["scope"]), is_scoped=True)
        self._by_digest[_digest(token)] = caller


def _parse_entries(tokens: str) -> list[dict[str, Any]]:
    try:
        entries = json.loads(tokens, object_pairs_hook=_refuse_duplicate_keys)
    except json.JSONDecodeError as error:
        raise InputError(f"the tokens are not valid JSON: {error}") from None
    if not (entries and isinstance(entries, list) and all(isinstance(e, dict) for e in entries)):
        raise InputError(
            'the tokens must be a list, as in [{"token": "...", "scope": {"tenant": "acme"}}]'
        )
    return entries


def _refuse_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON would keep the last, and so drop a part of a scope."""
    if len(dict(pairs)) < len(pairs):
        raise InputError("an object in the tokens has the same key twice")
    return dict(pairs)


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()
