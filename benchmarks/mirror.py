"""A nightly mirror of a SQLite table: what each night embeds, and how long it takes.

python -m benchmarks.mirror [--rows 100000] [--model NAME]
"""

import argparse
import random
import sqlite3
import tempfile
import time
import zlib

import numpy as np

from hybrid_retriever import HybridRetriever
from hybrid_retriever.models.transformer import TransformerEncoder

WORDS = [f"word{number}" for number in range(20_000)]


class CountingEncoder:
    """Counts its inputs. Without a model, it makes a vector from a text's checksum."""

    name = "counting"

    def __init__(self, model):
        self.inputs = 0
        self._model = model and TransformerEncoder(model)
        self._vectors = np.random.default_rng(0).standard_normal((4096, 32))

    def encode_documents(self, texts):
        self.inputs += len(texts)
        return self._model.encode_documents(texts) if self._model else self.encode_queries(texts)

    def encode_queries(self, texts):
        if self._model:
            return self._model.encode_queries(texts)
        return self._vectors[[zlib.crc32(text.encode()) % 4096 for text in texts]]


def mirror(database, path, encoder):
    rows = database.execute("SELECT id, body, team FROM tickets")
    documents = (
        {"id": f"tickets/{id}", "text": body, "metadata": {"table": "tickets", "team": team}}
        for id, body, team in rows
    )
    with HybridRetriever(path, model=encoder) as retriever:
        return retriever.add(documents, replace={"table": "tickets"})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--model")
    options = parser.parse_args()
    rng, database = random.Random(0), sqlite3.connect(":memory:")
    database.create_function("prose", 0, lambda: " ".join(rng.choices(WORDS, k=40)))
    database.execute("CREATE TABLE tickets (id INTEGER PRIMARY KEY, body TEXT, team TEXT)")
    insert = "INSERT INTO tickets (body, team) VALUES (prose(), 'support');"
    nights = {
        "first": insert * options.rows,
        "unchanged": "",
        "1% each edited, reassigned, deleted and new": f"""
            UPDATE tickets SET body = prose() WHERE id % 100 = 1;
            UPDATE tickets SET team = 'sales' WHERE id % 100 = 2;
            DELETE FROM tickets WHERE id % 100 = 3; {insert * (options.rows // 100)}""",
    }
    encoder = CountingEncoder(options.model)
    with tempfile.TemporaryDirectory() as path:
        for night, changes in nights.items():
            database.executescript(changes)
            encoder.inputs, started, used = 0, time.perf_counter(), time.process_time()
            result = mirror(database, path, encoder)
            seconds, used = time.perf_counter() - started, time.process_time() - used
            print(f"{night}: {seconds:.2f} s, {used:.2f} s of CPU")
            print(f"  {encoder.inputs:,} texts embedded, {result}")


if __name__ == "__main__":
    main()
