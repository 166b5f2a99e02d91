"""Measures a retriever on labelled queries, and tunes it to them."""

from hybrid_retriever.evaluation.evaluator import evaluate
from hybrid_retriever.evaluation.label_files import read_beir, read_labels, read_qrels, read_queries
from hybrid_retriever.evaluation.report import Evaluation
from hybrid_retriever.evaluation.tuning import Tuning, tune

__all__ = [
    "Evaluation",
    "Tuning",
    "evaluate",
    "read_beir",
    "read_labels",
    "read_qrels",
    "read_queries",
    "tune",
]
