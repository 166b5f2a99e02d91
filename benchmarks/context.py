"""The share of answer characters inside a context, beside glue over recursive chunks.

The folder is in BEIR's layout, and each query lists its answer in `metadata.spans`.
"""

import argparse
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from langchain_text_splitters import RecursiveCharacterTextSplitter
from tokenizers import Tokenizer

from benchmarks.peers import DEPTH, Glue
from benchmarks.results import OURS, table
from benchmarks.vectors import MINILM, CachedEncoder, plain_vectors
from hybrid_retriever import Document, HybridRetriever
from hybrid_retriever.evaluation.label_files import CorpusFile
from hybrid_retriever.evaluation.metrics import AnswerScorer, PassageSpan, Quote

CHUNK_CHARACTERS = 1000

Chunk = tuple[str, int, str]  # a document's id, an offset in it, and the text from there
Packed = tuple[list[PassageSpan], int]  # what a context holds, and its size in tokens


def quotes_of(spans: list[dict[str, Any]]) -> dict[str, list[Quote]]:
    quotes: dict[str, list[Quote]] = {}
    for span in spans:
        quotes.setdefault(span["doc"], []).append(Quote(start=span["start"], end=span["end"]))
    return quotes


def glue_rankings(
    documents: Sequence[Document], queries: list[str], model: str
) -> list[list[Chunk]]:
    splitter = RecursiveCharacterTextSplitter(
        chunk_size=CHUNK_CHARACTERS, chunk_overlap=0, add_start_index=True
    )
    chunks = [
        (document.id, chunk.metadata["start_index"], chunk.page_content)
        for document in documents
        for chunk in splitter.create_documents([document.text])
    ]
    texts = [text for _, _, text in chunks]
    glue = Glue(texts, model, plain_vectors(model, texts))
    return [
        [chunks[row] for row in glue.search(query, DEPTH, vector)]
        for query, vector in zip(queries, plain_vectors(model, queries), strict=True)
    ]


def glue_context(chunks: list[Chunk], budget: int, tokenizer: Tokenizer, cut: bool) -> Packed:
    """Chunks under labels like ours, until one does not fit. It is left out, or `cut` to fit."""
    spans: list[PassageSpan] = []
    prompt, tokens = "", 0
    for id, start, text in chunks:
        before = f"{prompt}\n\n[{len(spans) + 1}] {id}\n".lstrip()
        offsets = tokenizer.encode(before + text, add_special_tokens=False).offsets
        if len(offsets) > budget:
            if cut and (kept := offsets[budget][0] - len(before)) > 0:
                return [*spans, PassageSpan(id, start, start + kept)], budget
            break
        prompt, tokens = before + text, len(offsets)
        spans.append(PassageSpan(id, start, start + len(text)))
    return spans, tokens


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.context", description=__doc__)
    add = parser.add_argument
    add("folder", type=Path)
    add("--budget", type=int, default=1000, help="tokens in a context (default: %(default)s)")
    add("--tokenizer", default="openai-community/gpt2", help="counts them (default: %(default)s)")
    add("--model", default=MINILM, help="for every system (default: %(default)s)")
    add("--sizes", type=int, nargs="+", default=[], help="further rows, by passage_tokens")
    add("--overlap", type=int, default=0, help="in our passages, in tokens")
    given = parser.parse_args(arguments)

    documents = list(CorpusFile(given.folder / "corpus.jsonl"))
    queries = list(map(json.loads, (given.folder / "queries.jsonl").read_bytes().splitlines()))
    answers = {query["_id"]: quotes_of(query["metadata"]["spans"]) for query in queries}
    judge = AnswerScorer(answers, {document.id: document for document in documents}.get)
    tokenizer = Tokenizer.from_pretrained(given.tokenizer)
    texts = [query["text"] for query in queries]
    encoder = CachedEncoder(given.model)

    def count_tokens(text: str) -> int:
        return len(tokenizer.encode(text, add_special_tokens=False))

    def ours(size: int | None) -> Iterator[Packed]:
        with HybridRetriever(model=encoder, passage_tokens=size, overlap=given.overlap) as index:
            index.add(documents)
            for text, vector in zip(texts, index.embed(texts), strict=True):
                found = index.context(
                    text, given.budget, count_tokens=count_tokens, embedding=vector
                )
                yield [PassageSpan(s.id, s.start, s.end) for s in found.sources], found.tokens

    rankings = glue_rankings(documents, texts, given.model)
    systems: dict[str, Iterable[Packed]] = {
        name: [glue_context(chunks, given.budget, tokenizer, cut) for chunks in rankings]
        for name, cut in (("glue, whole chunks", False), ("glue, last chunk cut", True))
    }
    baselines = list(systems)
    systems[OURS] = ours(None)
    systems |= {f"{OURS}, passage_tokens={size}": ours(size) for size in given.sizes}

    missed, sizes = {}, {}
    for name, packed in systems.items():
        contexts, sizes[name] = zip(*packed, strict=True)
        missed[name] = 1 - judge.score(contexts)["answer_recall"]
        print(f"{name}: {1 - missed[name].mean():.1%}", file=sys.stderr)
    samples = np.random.default_rng(0).integers(len(queries), size=(2000, len(queries)))

    def change(name: str, baseline: str) -> str:
        """In what is missed, with a 95% interval from a paired bootstrap over queries."""
        new, old = missed[name], missed[baseline]
        low, high = np.percentile(new[samples].mean(1) / old[samples].mean(1) - 1, [2.5, 97.5])
        return f"{new.mean() / old.mean() - 1:+.0%} ({low:+.0%} to {high:+.0%})"

    print(f"{len(queries)} queries, {given.budget} tokens by {given.tokenizer}, {given.model}\n")
    print(
        table(
            ["system", "answer inside", "mean tokens", *(f"missed, to {b}" for b in baselines)],
            (
                [
                    name,
                    f"{1 - missed[name].mean():.1%}",
                    f"{np.mean(sizes[name]):.0f}",
                    *("" if name in baselines else change(name, b) for b in baselines),
                ]
                for name in systems
            ),
        )
    )


if __name__ == "__main__":
    main()
