"""How much of its budget a context fills with the default counter, by real tokenizers."""

import argparse
import dataclasses
import random
import re
from collections.abc import Sequence
from pathlib import Path

from tokenizers import Tokenizer

from benchmarks.results import table
from benchmarks.vectors import MINILM
from hybrid_retriever import HybridRetriever
from hybrid_retriever.readers import read

TOKENIZERS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", MINILM]
QUERIES = 40  # each of five words, drawn from the documents


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fill", description=__doc__)
    parser.add_argument("sources", type=Path, nargs="+", help="files or folders, a row for each")
    parser.add_argument("--budget", type=int, default=1500, help="(default: %(default)s)")
    parser.add_argument("--lines", default="", help="keep only the lines that start so, such as |")
    given = parser.parse_args(arguments)
    tokenizers = list(map(Tokenizer.from_pretrained, TOKENIZERS))
    rows = []
    for source in given.sources:
        texts = contexts(source, given.lines, given.budget)
        rows.append([source.name, *(shares(each, texts, given.budget) for each in tokenizers)])
    print(table(["source", *TOKENIZERS], rows))


def contexts(source: Path, start: str, budget: int) -> list[str]:
    documents = []
    for document in read(source):
        lines = [line for line in document.text.split("\n") if line.startswith(start)]
        documents.append(dataclasses.replace(document, text="\n".join(lines)))
    words = [word for each in documents for word in re.findall(r"[a-z]{4,}", each.text)]
    rng = random.Random(0)
    with HybridRetriever(model=None) as index:
        index.add(documents)
        return [index.context(" ".join(rng.sample(words, 5)), budget).text for _ in range(QUERIES)]


def shares(tokenizer: Tokenizer, texts: list[str], budget: int) -> str:
    """The mean and the range."""
    tokenizer.no_truncation()
    tokenizer.no_padding()
    found = [len(tokenizer.encode(text, add_special_tokens=False)) / budget for text in texts]
    return f"{sum(found) / len(found):.0%} ({100 * min(found):.0f}-{100 * max(found):.0f})"


if __name__ == "__main__":
    main()
