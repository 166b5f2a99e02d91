"""The commands `questions`, `eval`, `tune` and `compare`."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hybrid_retriever.calls import Option, Where
from hybrid_retriever.cli.options import Index, Json, ModelFlags, OptionalIndex, open_retriever
from hybrid_retriever.cli.output import note, note_unknown_keys, progress, show
from hybrid_retriever.errors import InputError

if TYPE_CHECKING:
    from hybrid_retriever.evaluation.label_files import CorpusFile
    from hybrid_retriever.retriever import HybridRetriever

BATCH = 1_000  # documents in each commit, so that an interrupted run resumes
METRIC_HELP = (
    "The metric to compare by, such as ndcg, recall or answer_recall. The default is a metric of "
    "answers if most labels quote an answer, and otherwise ndcg."
)

Labels = Annotated[
    Path, Option("A BEIR folder, a CSV of question and document id, or (with --qrels) queries.")
]
Qrels = Annotated[Path | None, Option("TREC qrels for a file of queries.", "FILE")]
Cutoff = Annotated[
    int, typer.Option("-k", min=1, metavar="N", help="How many hits count for each query.")
]
Budget = Annotated[
    int, typer.Option(min=1, metavar="N", help="The size of the context to find answers in.")
]
Metric = Annotated[str | None, Option(METRIC_HELP, "NAME")]


class LabelFlags(ModelFlags, total=False):
    qrels: Qrels
    split: Annotated[str, Option("Which of a BEIR folder's qrels to use.  [default: test]", "NAME")]


def questions_command(
    file: Annotated[Path, Option("The CSV to write, or to add to.")],
    index: Index,
    llm: Annotated[
        str, Option("A chat model of the server at OPENAI_BASE_URL.", "openai:NAME", "--llm")
    ],
    count: Annotated[
        int, typer.Option("--count", "-n", min=1, metavar="N", help="The total of questions.")
    ] = 100,
    filter: Where = None,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="Seeds the sampling.")] = 0,
    json: Json = False,
) -> None:
    """Have a language model write questions about an index.

    The sampled passages are sent to the server at OPENAI_BASE_URL, with any OPENAI_API_KEY. The
    file is for eval, tune and compare. Its rows are never changed, and a second run resumes.

    Example:
      export OPENAI_BASE_URL=http://localhost:11434/v1
      hybrid-retriever questions questions.csv --index kb --llm openai:llama3.2
    """
    from hybrid_retriever.evaluation import write_questions

    with open_retriever(index) as retriever, progress("Asking", 1) as advance:
        note_unknown_keys(retriever, filter)
        result = write_questions(
            retriever, file, llm, count, filter=filter, seed=seed, progress=advance
        )
    show(result, json)
    if not result.earlier + result.written:
        note("error: none of the model's replies held a usable question; try another model")
        raise typer.Exit(1)


def eval_command(
    labels: Labels,
    flags: LabelFlags,
    index: OptionalIndex = None,
    k: Cutoff = 10,
    filter: Where = None,
    max_tokens: Budget = 2000,
    rerank: Annotated[bool, Option("Rerank with a cross-encoder.")] = False,
    runs: Annotated[Path | None, Option("Write TREC runs and qrels here.", "DIR")] = None,
    json: Json = False,
) -> None:
    """Score each search mode on labelled queries.

    A BEIR folder's corpus is indexed in memory, or into --index, which the next run reuses. Other
    labels need the --index that they describe. If a CSV has the column answer, or start and end,
    it also scores how much of that text is in the best passages, and in a context.

    Examples:
      hybrid-retriever eval scifact/ --index scifact-index --runs runs/
      hybrid-retriever eval questions.csv --index kb
      hybrid-retriever eval topics.tsv --qrels qrels.txt --index kb --json
    """
    from hybrid_retriever.evaluation import evaluate

    with (
        _open_labelled(labels, index, filter, **flags) as given,
        progress("Searching", 1) as advance,
    ):
        result = evaluate(
            *given, k, max_tokens=max_tokens, filter=filter, rerank=rerank, progress=advance
        )
    show(result, json)
    if runs:
        note("Wrote " + ", ".join(map(str, result.write_runs(runs))))


def tune_command(
    labels: Labels,
    flags: LabelFlags,
    index: OptionalIndex = None,
    k: Cutoff = 10,
    metric: Metric = None,
    filter: Where = None,
    save: Annotated[bool, Option("Store the settings in the index, if they are better.")] = False,
    plot: Annotated[Path | None, Option("Draw k1 against b, as PNG, SVG or PDF.", "FILE")] = None,
    json: Json = False,
) -> None:
    """Look for better ranking settings on labelled queries.

    It searches k1, b, the title's weight, the legs' weights and RRF's k, and recommends them only
    if they gain significantly on queries they were not tuned on. Labels are as for eval.

    Examples:
      hybrid-retriever tune questions.csv --index kb --save
      hybrid-retriever tune scifact/ --split train --plot surface.png
    """
    from hybrid_retriever.evaluation import tune
    from hybrid_retriever.evaluation.metrics import check_metric
    from hybrid_retriever.evaluation.tuning import new_figure

    # Refuse what can be refused before the long work begins.
    measure = check_metric(metric) if metric else None
    if save and index is None:
        raise InputError("--save needs --index, as an index in memory is gone afterwards")
    if plot and plot.suffix[1:].lower() not in new_figure().canvas.get_supported_filetypes():
        raise InputError(f"--plot {plot} names no image format; end it in .png, .svg or .pdf")
    with _open_labelled(labels, index, filter, **flags) as given, progress("Tuning", 1) as advance:
        result = tune(*given, k, metric=measure, filter=filter, progress=advance)
        saved = save and result.save()
    show(result, json)
    if save:
        note(f"Saved in {index}." if saved else "Nothing was saved.")
    elif result.improved:
        note("To store them, run this again with --save" + ("." if index else " and --index."))
    if plot:
        plot.parent.mkdir(parents=True, exist_ok=True)
        result.plot().savefig(plot, dpi=150)


def compare_command(
    labels: Annotated[Path, Option("A CSV of labels, or (with --qrels) queries.")],
    models: Annotated[
        list[str], typer.Argument(metavar="MODEL", help="The models to try, such as fast.")
    ],
    index: Index,
    qrels: Qrels = None,
    k: Cutoff = 10,
    metric: Metric = None,
    max_tokens: Budget = 500,
    filter: Where = None,
    sample_characters: Annotated[
        int,
        typer.Option(
            min=0, metavar="N", help="How much other text to add to the relevant documents."
        ),
    ] = 3_000_000,
    json: Json = False,
) -> None:
    """Try other embedding models on labelled queries.

    It shows quality, significance, indexing time and query time. Each model indexes the relevant
    documents and a sample of the others, in memory. The index is not changed.

    Example:
      hybrid-retriever compare questions.csv fast multilingual --index kb
    """
    from hybrid_retriever.evaluation import compare_models
    from hybrid_retriever.evaluation.metrics import check_metric

    measure = check_metric(metric) if metric else None
    if labels.is_dir():
        raise InputError(f"{labels} is a folder; name a file of labels, or of queries with --qrels")
    with _open_labelled(labels, index, filter, qrels) as given, progress("Comparing", 1) as advance:
        result = compare_models(
            *given,
            [None if model.lower() == "none" else model for model in models],
            k,
            metric=measure,
            max_tokens=max_tokens,
            filter=filter,
            sample_characters=sample_characters,
            progress=advance,
        )
    show(result, json)


@contextmanager
def _open_labelled(
    labels: Path,
    index: Path | None,
    filter: Where,
    qrels: Qrels = None,
    split: str = "",
    **flags: Any,
) -> Iterator[tuple["HybridRetriever", dict[str, str], dict[str, Any]]]:
    """The index, the queries and their labels."""
    from hybrid_retriever.evaluation import label_files

    corpus = None
    if not labels.exists():
        raise InputError(f"there is no file or folder {labels}")
    if labels.is_dir():
        if qrels:
            raise InputError("--qrels goes with a file of queries; for a BEIR folder, use --split")
        corpus, queries, grades = label_files.read_beir(labels, split or "test")
    elif split:
        raise InputError(f"--split is for a BEIR folder, and {labels} is a file")
    elif index is None:
        raise InputError(f"{labels} holds no documents; name the index it describes with --index")
    elif qrels:
        queries, grades = label_files.read_queries(labels), label_files.read_qrels(qrels)
    else:
        queries, grades = label_files.read_labels(labels)
    with open_retriever(index, create=corpus is not None, **flags) as retriever:
        if corpus is not None:
            _index_corpus(retriever, corpus, index)
        note_unknown_keys(retriever, filter)
        yield retriever, queries, grades


def _index_corpus(retriever: "HybridRetriever", corpus: "CorpusFile", index: Path | None) -> None:
    """Add what the index lacks of the corpus. An index of anything else is left alone."""
    present, total = set(), 0
    for document in corpus:
        total += 1
        stored = retriever.get(document.id)
        if stored and (stored.title, stored.text) == (document.title, document.text):
            present.add(document.id)
    if len(present) < len(retriever):
        raise InputError(
            f"{index} holds documents that are not in {corpus.path}; give the corpus a folder of "
            "its own, or score this index by passing a file of queries and --qrels"
        )
    if len(present) < total:
        lacking = (document for document in corpus if document.id not in present)
        sample = islice(corpus, 0, None, 1 + total // BATCH)
        with progress("Indexing", total - len(present)) as advance, retriever.loading(sample):
            while batch := list(islice(lacking, BATCH)):
                retriever.add(batch, progress=advance)
