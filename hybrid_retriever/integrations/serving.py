"""What MCP and the HTTP service share: the limits on arguments, and the checks on filters."""

import logging
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from hybrid_retriever.calls import option_in
from hybrid_retriever.errors import InputError
from hybrid_retriever.filters.columns import loosely
from hybrid_retriever.filters.language import OPERATORS, negated_keys, parse_filter, tests_in
from hybrid_retriever.reader import Reader

log = logging.getLogger(__name__)

MOST_TESTS = 100  # in a filter
MOST_SPELLINGS = 4  # of one key; each needs a column of its own
FILTER_HELP = (
    'A test on metadata, such as {"team": "ops", "year": {"$gte": 2024}}. '
    f"Operators: {OPERATORS}."
)

Text = Annotated[str, Field(max_length=10_000)]
QueryText = Annotated[Text, Field(description="A question or keywords. Plain text: no operators.")]
CallFilter = Annotated[dict[str, Any] | None, Field(description=FILTER_HELP)]


def bounds(declaration: Any) -> Any:
    """The range that an `Option` allows, or the one in an annotation."""
    option = option_in(declaration)
    return option and Field(ge=option.least, le=option.most_served or option.most)


def checked_scope(retriever: Reader, filter: Mapping[str, Any]) -> Reader:
    """A scope to serve. A key that no document has is refused where a misspelling would leak."""
    scope = retriever.scoped(filter)
    for key in sorted(negated_keys(parse_filter(filter))):
        if not retriever.count({key: {"$exists": True}}):  # in an empty index too, which may fill
            raise InputError(
                f"no document has the key {key!r}, so the filter would hide nothing by it; check "
                "its spelling, or first index a document that has it"
            )
    for key in retriever.unknown_keys(filter):
        log.warning("No document has the key %r yet, so a scope shows none by it", key)
    return scope


def remarks_on(reader: Reader, filter: Mapping[str, Any] | None) -> dict[str, Any]:
    """The filter's unknown keys and the pending passages, if any. Too long a filter is refused.

    Call it before the search: a later count would leave out passages that the search missed.
    """
    tests = tests_in(parse_filter(filter)) if filter else []
    if len(tests) > MOST_TESTS:
        raise InputError(f"a filter may have {MOST_TESTS} tests; put alternatives into one $in")
    keys = dict.fromkeys(test.key for test in tests)
    if max(Counter(map(loosely, keys)).values(), default=0) > MOST_SPELLINGS:
        raise InputError(
            f"a filter may spell one key in {MOST_SPELLINGS} ways at most; write it with the same "
            "case and separators throughout"
        )
    # A long filter is slow to parse, so it is passed on only where that is needed.
    unknown_keys = keys and reader.unknown_keys(keys)
    pending = reader.pending() and reader.pending(filter)
    remarks = {"unknown_keys": unknown_keys, "pending": pending}
    return {name: each for name, each in remarks.items() if each}
