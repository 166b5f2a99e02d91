"""The filters and keywords of LangChain's FAISS store, in the retriever's terms."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from hybrid_retriever import limits
from hybrid_retriever.errors import InputError

# Values of its `DistanceStrategy`. All but the inner product measure squared Euclidean distance.
DISTANCE, INNER_PRODUCT = "EUCLIDEAN_DISTANCE", "MAX_INNER_PRODUCT"
STRATEGIES = (DISTANCE, INNER_PRODUCT, "COSINE", "DOT_PRODUCT")


def translate_options(options: Mapping[str, Any], strategy: str = DISTANCE) -> dict[str, Any]:
    """`fetch_k` makes room for filtering after the search, which is never needed here."""
    rest = {name: value for name, value in options.items() if name != "fetch_k"}
    rest["filter"] = translate_filter(rest.get("filter"))
    if (threshold := rest.pop("score_threshold", None)) is None:
        return rest
    if "min_similarity" in rest:
        raise InputError("give score_threshold or min_similarity, not both")
    if strategy == INNER_PRODUCT:
        return rest | {"min_similarity": limits.number("score_threshold", threshold, -1, 1)}
    distance = limits.number(
        "score_threshold, a squared distance of unit vectors,", threshold, 0, 4
    )
    return rest | {"min_similarity": 1 - distance / 2}


def translate_filter(filter: Any) -> Any:
    """That store writes `$neq` for `$ne`, and a bare list for `$in`."""
    if callable(filter):
        raise InputError(
            'a function cannot filter before ranking; write a mapping, as in {"tenant": "acme"}'
        )
    if isinstance(filter, PurePath):  # a value, which was stored as text
        return str(filter)
    if not isinstance(filter, Mapping):
        return filter  # None, or something for the retriever to refuse
    translated = {}
    for key, value in filter.items():
        if key in ("$and", "$or") and isinstance(value, list | tuple):
            value = [translate_filter(each) for each in value]
        elif isinstance(value, list) and not str(key).startswith("$"):
            value = {"$in": [translate_filter(each) for each in value]}
        else:
            value = translate_filter(value)
        translated["$ne" if key == "$neq" and "$ne" not in filter else key] = value
    return translated
