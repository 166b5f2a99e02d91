"""What a model makes of a fixed text, by which an index knows its model again."""

from typing import Any

import numpy as np

from hybrid_retriever.settings import Signature

PROBE = "Invoice 4471 was paid late, so the library closed its harbour branch in March."
ROLES = ("query", "document")

# How far, as 1 - cosine, two runs of one model may lie apart.
FLOAT32_NOISE = 1e-4
FLOAT16_NOISE = 2e-3
INT8_NOISE = 0.02


def distance(one: Any, other: Any) -> float:
    """1 - cosine. Vectors of two sizes are as far apart as can be."""
    if len(one) != len(other):
        return 2.0
    return float(1 - np.dot(one, other) / (np.linalg.norm(one) * np.linalg.norm(other)))


def difference(stored: Signature, found: Signature) -> str | None:
    """What tells the model that was found from the stored one, for a message."""
    for name, value in found["settings"].items():
        if value != stored["settings"].get(name, value):
            return f"its {name.replace('_', ' ')} is {value!r}, not {stored['settings'][name]!r}"
    noise = max(stored["noise"], found["noise"])
    for role in reversed(ROLES):
        if distance(stored["vectors"][role], found["vectors"][role]) > noise:
            return f"it gives a {role} another vector"
    return None
