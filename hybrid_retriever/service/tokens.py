"""Who may call the service, and what each caller sees."""

import hashlib
import json
import logging
import re
from pathlib import Path
from typing import Any, NamedTuple

from hybrid_retriever import limits
from hybrid_retriever.errors import HybridRetrieverError, InputError
from hybrid_retriever.integrations.serving import checked_scope
from hybrid_retriever.reader import Reader
from hybrid_retriever.retriever import HybridRetriever

log = logging.getLogger(__name__)

SHORTEST_TOKEN = 16
TOKEN = re.compile(rf"[!-~]{{{SHORTEST_TOKEN},}}")
KEYS = ("token", "scope", "write", "name")


class Caller(NamedTuple):
    name: str  # in the log and the queue
    reader: Reader
    is_scoped: bool = False
    may_write: bool = False


class Callers:
    """`tokens` is a tokens file, or its JSON. With None, anyone is a caller who sees everything."""

    def __init__(
        self, retriever: HybridRetriever, tokens: str | Path | None, writable: bool
    ) -> None:
        self.need_tokens = tokens is not None
        self._retriever, self._writable = retriever, writable
        self._anyone = Caller("anyone", retriever, may_write=writable)
        self._file = tokens if isinstance(tokens, Path) else None
        self._text = _read(tokens) if isinstance(tokens, Path) else tokens
        self._by_digest = {} if self._text is None else self._parse(self._text)
        self._failure = ""

    def __len__(self) -> int:
        return len(self._by_digest)

    def reload(self) -> None:
        """Take the file's tokens if they have changed. A faulty file is logged once."""
        try:
            # A pipe, as in --tokens <(command), can be read only once.
            if (
                self._file
                and not self._file.is_fifo()
                and (text := _read(self._file)) != self._text
            ):
                self._by_digest, self._text = self._parse(text), text
                log.info("Tokens reloaded: %d", len(self))
            self._failure = ""
        except (HybridRetrieverError, OSError) as error:
            if str(error) != self._failure:
                log.error("Reloading the tokens failed, so the earlier ones still hold: %s", error)
            self._failure = str(error)

    def identify(self, authorization: str) -> Caller | None:
        """Only digests are compared, so the time that this takes reveals nothing of a token."""
        if not self.need_tokens:
            return self._anyone
        scheme, _, token = authorization.partition(" ")
        return self._by_digest.get(_digest(token.strip())) if scheme.lower() == "bearer" else None

    def _parse(self, tokens: str) -> dict[bytes, Caller]:
        by_digest: dict[bytes, Caller] = {}
        for number, entry in enumerate(_parse_entries(tokens), 1):
            try:
                self._register(entry, by_digest)
            except InputError as error:
                raise InputError(f"token {number}: {error}") from None
        return by_digest

    def _register(self, entry: dict[str, Any], by_digest: dict[bytes, Caller]) -> None:
        if unknown := entry.keys() - KEYS:
            key = min(unknown)
            shown = f" {key!r}" if len(key) < SHORTEST_TOKEN else ""  # it may be a misplaced token
            raise InputError(f"unknown key{shown}; use {', '.join(KEYS)}")
        token, writes = entry.get("token"), entry.get("write", False)
        if not (isinstance(token, str) and TOKEN.fullmatch(token)):
            raise InputError(f'"token" needs {SHORTEST_TOKEN} or more ASCII characters, no spaces')
        if _digest(token) in by_digest:
            raise InputError("it is listed twice")
        if not isinstance(writes, bool):
            raise InputError('"write" must be true or false')
        name = limits.text('"name"', entry.get("name", ""), 100) or _digest(token).hex()[:8]
        caller = Caller(name, self._retriever, may_write=self._writable and writes)
        if "scope" in entry:  # even if it is null or empty, which is refused
            if writes:
                raise InputError("a token with a scope cannot write, as all scopes share the ids")
            caller = Caller(name, checked_scope(self._retriever, entry["scope"]), is_scoped=True)
        by_digest[_digest(token)] = caller


def _read(file: Path) -> str:
    try:
        return file.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8; save the tokens in that encoding") from None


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
