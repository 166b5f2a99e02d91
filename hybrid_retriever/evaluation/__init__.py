"""Measures a retriever on labelled queries, writes such queries, and tunes it to them."""

from hybrid_retriever.evaluation.evaluator import Evaluation as Evaluation
from hybrid_retriever.evaluation.evaluator import evaluate as evaluate
from hybrid_retriever.evaluation.label_files import read_beir as read_beir
from hybrid_retriever.evaluation.label_files import read_labels as read_labels
from hybrid_retriever.evaluation.label_files import read_qrels as read_qrels
from hybrid_retriever.evaluation.label_files import read_queries as read_queries
from hybrid_retriever.evaluation.labels import FollowUp as FollowUp
from hybrid_retriever.evaluation.metrics import Quote as Quote
from hybrid_retriever.evaluation.model_comparison import ModelComparison as ModelComparison
from hybrid_retriever.evaluation.model_comparison import compare_models as compare_models
from hybrid_retriever.evaluation.questions import QuestionFile as QuestionFile
from hybrid_retriever.evaluation.questions import write_questions as write_questions
from hybrid_retriever.evaluation.tuning import Tuning as Tuning
from hybrid_retriever.evaluation.tuning import tune as tune
