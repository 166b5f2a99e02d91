import os
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

os.environ.update(
    HAYSTACK_TELEMETRY_ENABLED="False",
    HF_HUB_DISABLE_TELEMETRY="1",
    LANGSMITH_TRACING="false",
    ORT_DISABLE_TELEMETRY="1",
    RAY_USAGE_STATS_ENABLED="0",
)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SHARED = Path(__file__).parents[2] / "shared"


class WordEncoder:
    """A user's `Encoder`: each word adds a fixed random vector. It records what it embeds."""

    def __init__(self, name="words", dimension=32):
        self.name = name
        self.dimension = dimension
        self.documents = []

    def encode_documents(self, texts):
        self.documents += texts
        return self.encode_queries(texts)

    def encode_queries(self, texts):
        return [sum(map(self._word, ["", *text.lower().split()])) for text in texts]

    def _word(self, word):
        seed = zlib.crc32(f"{self.name} {word}".encode())
        return np.random.default_rng(seed).standard_normal(self.dimension)


@pytest.fixture
def encoder():
    return WordEncoder()


@pytest.fixture(scope="session")
def minilm():
    """The real model, loaded once. Pass it as `model=`."""
    from hybrid_retriever.models.transformer import TransformerEncoder

    return TransformerEncoder(MINILM)


@pytest.fixture
def saved(tmp_path):
    """Saves a file, and reads it."""
    from hybrid_retriever.readers import read

    def save(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read(tmp_path / name, **options))

    return save


def shared(path):
    """A file of the public collections beside the checkout. Without them, the test is skipped."""
    if not (SHARED / path).exists():
        pytest.skip(f"{path} is not beside the checkout")
    return SHARED / path
