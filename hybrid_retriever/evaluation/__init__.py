"""Measures a retriever on labelled queries, writes such queries, and tunes it to them."""

from hybrid_retriever.evaluation.answers import Quote
from hybrid_retriever.evaluation.evaluator import Evaluation, evaluate
from hybrid_retriever.evaluation.label_files import read_beir, read_labels, read_qrels, read_queries
from hybrid_retriever.evaluation.model_comparison import ModelComparison, compare_models
from hybrid_retriever.evaluation.questions import QuestionFile, write_questions
from hybrid_retriever.evaluation.tuning import Tuning, tune

__all__ = [
    "Evaluation",
    "ModelComparison",
    "QuestionFile",
    "Quote",
    "Tuning",
    "compare_models",
    "evaluate",
    "read_beir",
    "read_labels",
    "read_qrels",
    "read_queries",
    "tune",
    "write_questions",
]
