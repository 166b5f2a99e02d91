"""The commands `eval`, `tune` and `compare`."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hybrid_retriever.cli.options import (
    FilterOption,
    IndexOption,
    JsonOption,
    LanguageOption,
    ModelOption,
    OptionalIndexOption,
    note,
    note_unknown_keys,
    open_retriever,
    parse_filters,
    print_json,
    progress,
    recipe_options,
)
from hybrid_retriever.errors import InputError

if TYPE_CHECKING:
    from hybrid_retriever.evaluation.label_files import CorpusFile
    from hybrid_retriever.retriever import HybridRetriever

BATCH = 1_000  # documents in each commit, so that an interrupted run resumes

LabelsArgument = Annotated[
    Path,
    typer.Argument(
        metavar="LABELS",
        help="A BEIR folder, a CSV of question and document id, or (with --qrels) queries.",
    ),
]
QrelsOption = Annotated[
    Path | None, typer.Option("--qrels", metavar="FILE", help="TREC qrels for a file of queries.")
]
SplitOption = Annotated[
    str | None,
    typer.Option("--split", metavar="NAME", help="Of a BEIR folder's qrels.  [default: test]"),
]
CutoffOption = Annotated[
    int, typer.Option("-k", min=1, metavar="N", help="How many hits count for each query.")
]
BudgetOption = Annotated[
    int, typer.Option(min=1, metavar="N", help="Of the context in which answers are sought.")
]
MetricOption = Annotated[
    str | None,
    typer.Option(
        "--metric",
        metavar="NAME",
        help="Such as ndcg, recall or answer_recall.  "
        "[default: one of the answers if most labels give them, else ndcg]",
    ),
]


def eval_command(
    labels: LabelsArgument,
    index: OptionalIndexOption = None,
    qrels: QrelsOption = None,
    split: SplitOption = None,
    k: CutoffOption = 10,
    filter: FilterOption = None,
    max_tokens: BudgetOption = 2000,
    rerank: Annotated[bool, typer.Option("--rerank", help="Rerank with a cross-encoder.")] = False,
    runs: Annotated[
        Path | None, typer.Option("--runs", metavar="DIR", help="Write TREC runs and qrels here.")
    ] = None,
    model: ModelOption = None,
    language: LanguageOption = None,
    as_json: JsonOption = False,
) -> None:
    """Score sparse, dense and hybrid search on labelled queries.

    A BEIR folder's corpus is indexed in memory, or into --index, which the next run reuses. Other
    labels need the --index that they describe. If a CSV has the column answer, or start and end,
    it also scores how much of that text is in the best passages, and in a context.

    \b
    Examples:
      hybrid-retriever eval scifact/ --index scifact-index --runs runs/
      hybrid-retriever eval questions.csv --index kb
      hybrid-retriever eval topics.tsv --qrels qrels.txt --index kb --json
    """
    from hybrid_retriever.evaluation import evaluate

    tests = parse_filters(filter)
    with (
        _labelled_index(labels, qrels, split, index, model=model, language=language) as given,
        progress("Searching", 1) as advance,
    ):
        note_unknown_keys(given[0], tests)
        result = evaluate(
            *given, k, max_tokens=max_tokens, filter=tests, rerank=rerank, progress=advance
        )
    show(result, as_json)
    if runs:
        note("Wrote " + ", ".join(map(str, result.write_runs(runs))))


def tune_command(
    labels: LabelsArgument,
    index: OptionalIndexOption = None,
    qrels: QrelsOption = None,
    split: SplitOption = None,
    k: CutoffOption = 10,
    metric: MetricOption = None,
    filter: FilterOption = None,
    save: Annotated[
        bool, typer.Option("--save", help="Store the settings in the index, if they gain.")
    ] = False,
    plot: Annotated[
        Path | None,
        typer.Option("--plot", metavar="FILE", help="Draw k1 against b, as PNG, SVG or PDF."),
    ] = None,
    model: ModelOption = None,
    language: LanguageOption = None,
    as_json: JsonOption = False,
) -> None:
    """Look for better ranking settings on labelled queries.

    It searches k1, b, the title's weight, the legs' weights and RRF's k, and recommends them only
    if they gain significantly on queries they were not tuned on. Labels are as for eval.

    \b
    Examples:
      hybrid-retriever tune questions.csv --index kb --save
      hybrid-retriever tune scifact/ --split train --plot surface.png
    """
    from hybrid_retriever.evaluation import tune
    from hybrid_retriever.evaluation.metrics import check_metric
    from hybrid_retriever.evaluation.tuning import new_figure

    # Refuse what can be refused before the long work begins.
    tests, measure = parse_filters(filter), check_metric(metric) if metric else None
    if save and index is None:
        raise InputError("--save needs --index, as an index in memory is gone afterwards")
    if plot and plot.suffix[1:].lower() not in new_figure().canvas.get_supported_filetypes():
        raise InputError(f"--plot {plot} names no image format; end it in .png, .svg or .pdf")
    with _labelled_index(labels, qrels, split, index, model=model, language=language) as given:
        note_unknown_keys(given[0], tests)
        with progress("Tuning", 1) as advance:
            result = tune(*given, k, metric=measure, filter=tests, progress=advance)
        saved = save and result.save()
    show(result, as_json)
    if save:
        note(f"Saved in {index}." if saved else "Nothing was saved.")
    elif result.improved:
        note("To store them, run this again with --save" + ("." if index else " and --index."))
    if plot:
        plot.parent.mkdir(parents=True, exist_ok=True)
        result.plot().savefig(plot, dpi=150)


def compare_command(
    labels: Annotated[
        Path, typer.Argument(metavar="LABELS", help="A CSV of labels, or (with --qrels) queries.")
    ],
    models: Annotated[
        list[str], typer.Argument(metavar="MODEL", help="Each as for --model, such as fast.")
    ],
    index: IndexOption,
    qrels: QrelsOption = None,
    k: CutoffOption = 10,
    metric: MetricOption = None,
    max_tokens: BudgetOption = 500,
    filter: FilterOption = None,
    sample_characters: Annotated[
        int, typer.Option(min=0, metavar="N", help="Of documents beside the relevant ones.")
    ] = 3_000_000,
    as_json: JsonOption = False,
) -> None:
    """Try other embedding models against the index's own, on labelled queries.

    It shows quality, significance, indexing time and query time. Each model indexes the relevant
    documents and a sample of the others, in memory. The index is not changed.

    \b
    Example:
      hybrid-retriever compare questions.csv fast multilingual --index kb
    """
    from hybrid_retriever.evaluation import compare_models
    from hybrid_retriever.evaluation.metrics import check_metric

    tests, measure = parse_filters(filter), check_metric(metric) if metric else None
    if labels.is_dir():
        raise InputError(f"{labels} is a folder; name a file of labels, or of queries with --qrels")
    with _labelled_index(labels, qrels, None, index) as given, progress("Comparing", 1) as advance:
        note_unknown_keys(given[0], tests)
        result = compare_models(
            *given,
            [recipe_options(model)["model"] for model in models],
            k,
            metric=measure,
            max_tokens=max_tokens,
            filter=tests,
            sample_characters=sample_characters,
            progress=advance,
        )
    show(result, as_json)


def show(result: Any, as_json: bool) -> None:
    if as_json:
        print_json(result.to_dict())
    else:
        print(result, flush=True)


@contextmanager
def _labelled_index(
    labels: Path, qrels: Path | None, split: str | None, index: Path | None, **options: Any
) -> Iterator[tuple["HybridRetriever", dict[str, str], dict[str, Any]]]:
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
    with open_retriever(index, create=corpus is not None, **options) as retriever:
        if corpus is not None:
            _fill(retriever, corpus, index)
        yield retriever, queries, grades


def _fill(retriever: "HybridRetriever", corpus: "CorpusFile", index: Path | None) -> None:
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
