"""Whether model-labelled questions rank modes and models as a collection's real labels do.

Each folder is in BEIR's layout. Replies and vectors are cached, so a second run is quick.
"""

import argparse
import dataclasses
import functools
import json
import tempfile
from collections.abc import Iterator, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.collection import Collection
from benchmarks.results import table
from benchmarks.vectors import CachedEncoder, cache_folder
from hybrid_retriever import HybridRetriever
from hybrid_retriever.documents import Array
from hybrid_retriever.evaluation import evaluate, read_labels, tune, write_questions
from hybrid_retriever.evaluation.label_files import Labels
from hybrid_retriever.evaluation.metrics import Comparison, compare
from hybrid_retriever.evaluation.model_comparison import CONTEXT_TOKENS
from hybrid_retriever.evaluation.questions import TRIES, build_prompt
from hybrid_retriever.evaluation.sampling import sample_passages
from hybrid_retriever.models.encoders import SHORT_NAMES
from hybrid_retriever.sparse.query import parse_query

LLM = "HuggingFaceTB/SmolLM2-360M-Instruct"
MODELS = ("english", "fast", "multilingual")
BATCH, REPLY_TOKENS = 16, 48
SIGNIFICANT = 0.05

Scores = dict[str, Array]  # each query's, by system


class LocalModel:
    """Greedy replies. It knows which `prompts` will come, and so answers a batch at a time."""

    def __init__(self, name: str, prompts: list[str]) -> None:
        self._name, self._prompts = name, prompts
        self._file = cache_folder() / f"replies-{name.replace('/', '-')}.jsonl"
        self._file.touch()
        self._replies = dict(map(json.loads, self._file.read_bytes().splitlines()))

    def __call__(self, prompt: str) -> str:
        if prompt not in self._replies:
            batch = self._prompts[self._prompts.index(prompt) :][:BATCH]
            chats = [[{"role": "user", "content": each}] for each in batch]
            outputs = generator(self._name)(
                chats, batch_size=BATCH, max_new_tokens=REPLY_TOKENS, do_sample=False
            )
            with self._file.open("a") as stream:
                for each, (output,) in zip(batch, outputs, strict=True):
                    self._replies[each] = output["generated_text"][-1]["content"]
                    print(json.dumps([each, self._replies[each]]), file=stream)
        return self._replies[prompt]


@functools.cache
def generator(name: str) -> Any:
    from transformers import pipeline

    loaded = pipeline("text-generation", name, dtype="bfloat16")
    loaded.tokenizer.padding_side = "left"
    return loaded


def model_labels(index: HybridRetriever, llm: str, count: int) -> Labels:
    prompts = list(map(build_prompt, sample_passages(index, TRIES * count, seed=0)))
    with tempfile.TemporaryDirectory() as folder:
        written = write_questions(index, f"{folder}/questions.csv", LocalModel(llm, prompts), count)
        print(f"{written.written} questions kept; dropped: {dict(written.dropped)}", flush=True)
        return read_labels(written.path)


def shared_terms(index: HybridRetriever, labels: Labels) -> float:
    """The mean share of a query's terms, but for stop words, that a relevant document has."""
    shares = []
    for id, text in labels.queries.items():
        query = parse_query(index.analyzer, text)
        relevant = (index.get(each) for each, label in labels.qrels[id].items() if _counts(label))
        texts = [f"{each.title}\n{each.text}" for each in relevant if each]
        asked = query.terms[query.counts > 0]
        if held := [np.isin(asked, parse_query(index.analyzer, each).terms) for each in texts]:
            shares.append(np.mean(held))
    return float(np.mean(shares))


def _counts(label: Any) -> bool:
    return not isinstance(label, int) or label > 0


def scores_of(indexes: dict[str, HybridRetriever], labels: Labels) -> dict[str, Scores]:
    """By metric. The keyword leg is that of the first model's index."""
    scores: dict[str, Scores] = {}
    for model, index in indexes.items():
        for mode, metrics in evaluate(index, *labels, max_tokens=CONTEXT_TOKENS).scores.items():
            system = mode if mode == "sparse" else f"{mode}, {model}"
            for metric in {"ndcg", "answer_mrr", "answer_in_context"} & metrics.keys():
                scores.setdefault(metric, {}).setdefault(system, metrics[metric])
    return scores


def pairs(models: Sequence[str]) -> Iterator[tuple[str, str]]:
    """The modes under the first model, and the models in each mode."""
    yield from combinations([f"hybrid, {models[0]}", f"dense, {models[0]}", "sparse"], 2)
    for mode in ("dense", "hybrid"):
        yield from combinations([f"{mode}, {model}" for model in models], 2)


def gap(test: Comparison) -> str:
    return f"{test.gain:+.3f}{'*' if test.p_value < SIGNIFICANT else ''}"


def tuned_on(made: Labels, index: HybridRetriever, real: Labels) -> str:
    """What the settings that are best for the model's questions do to the real ones."""
    tuning = tune(index, *made)
    changes = {name: new for name, new in tuning.best.items() if new != tuning.current[name]}
    before, after = (evaluate(index, *real, mode="hybrid", **each) for each in ({}, changes))
    return (
        f"{changes}, {'' if tuning.improved else 'not '}recommended; "
        f"held out {gap(tuning.held_out)}, on real queries {gap(after.compare(before))}"
    )


def unmarked(made: Labels) -> Labels:
    """As if people had asked them, so that `tune` weighs the legs by them too."""
    qrels = {
        query: {
            id: dataclasses.replace(quote, model_labelled=False) for id, (quote,) in each.items()
        }
        for query, each in made.qrels.items()
    }
    return Labels(made.queries, qrels)


def report(folder: Path, models: Sequence[str], llm: str, count: int) -> None:
    data = Collection(folder)
    print(f"\n## {folder.name}\n")
    indexes = {m: HybridRetriever(model=CachedEncoder(SHORT_NAMES.get(m, m))) for m in models}
    for index in indexes.values():
        index.add(data.documents)
    first = indexes[models[0]]
    made = model_labels(first, llm, count)
    print(
        f"Terms that the relevant document has: {shared_terms(first, data.labels):.0%} for "
        f"{len(data.labels.queries)} real queries, {shared_terms(first, made):.0%} for the model's"
    )
    by_model = scores_of(indexes, made)
    columns = {
        "real, nDCG@10": scores_of(indexes, data.labels)["ndcg"],
        "model-labelled, nDCG@10": by_model["ndcg"],
        "model-labelled, answer MRR@10": by_model["answer_mrr"],
        f"model-labelled, answer in {CONTEXT_TOKENS} tokens": by_model["answer_in_context"],
    }
    means = [
        [system, *(f"{scores[system].mean():.3f}" for scores in columns.values())]
        for system in by_model["ndcg"]
    ]
    gaps = [
        [f"{one} - {other}", *(gap(compare(each[one], each[other])) for each in columns.values())]
        for one, other in pairs(models)
    ]
    print(f"\n{table([f'* p < {SIGNIFICANT}', *columns], means + gaps)}", flush=True)
    print(f"\ntune: {tuned_on(made, first, data.labels)}")
    print(f"tune, without the mark: {tuned_on(unmarked(made), first, data.labels)}", flush=True)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.questions", description=__doc__)
    add = parser.add_argument
    add("folders", type=Path, nargs="+")
    add("--llm", default=LLM, help="writes the questions (default: %(default)s)")
    add("--count", type=int, default=150, help="for each collection (default: %(default)s)")
    add("--models", nargs="+", default=list(MODELS), help="(default: %(default)s)")
    given = parser.parse_args(arguments)
    for folder in given.folders:
        report(folder, given.models, given.llm, given.count)


if __name__ == "__main__":
    main()
