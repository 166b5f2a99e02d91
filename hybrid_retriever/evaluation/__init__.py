"""Measures a retriever on labelled queries, and tunes it to them."""

from hybrid_retriever.evaluation.evaluator import evaluate
from hybrid_retriever.evaluation.files import read_beir, read_labels, read_qrels, read_queries
from hybrid_retriever.evaluation.report import Evaluation

__all__ = ["Evaluation", "evaluate", "read_beir", "read_labels", "read_qrels", "read_queries"]
