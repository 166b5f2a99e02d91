"""The command `questions`."""

from pathlib import Path
from typing import Annotated

import typer

from hybrid_retriever.cli.evaluation import show
from hybrid_retriever.cli.options import (
    FilterOption,
    IndexOption,
    JsonOption,
    note,
    note_unknown_keys,
    open_retriever,
    parse_filters,
    progress,
)


def questions_command(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The CSV to write, or to add to.")],
    index: IndexOption,
    llm: Annotated[
        str,
        typer.Option(
            "--llm", metavar="openai:NAME", help="A chat model of the server at OPENAI_BASE_URL."
        ),
    ],
    count: Annotated[
        int, typer.Option("--count", "-n", min=1, metavar="N", help="Questions in the file.")
    ] = 100,
    filter: FilterOption = None,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="Picks the passages.")] = 0,
    as_json: JsonOption = False,
) -> None:
    """Have a language model write questions about the index's passages.

    The sampled passages are sent to the server at OPENAI_BASE_URL, with any OPENAI_API_KEY. The
    file is for eval, tune and compare. Its rows are never changed, and a second run resumes.

    \b
    Example:
      export OPENAI_BASE_URL=http://localhost:11434/v1
      hybrid-retriever questions questions.csv --index kb --llm openai:llama3.2
    """
    from hybrid_retriever.evaluation import write_questions

    tests = parse_filters(filter)
    with open_retriever(index) as retriever, progress("Asking", 1) as advance:
        note_unknown_keys(retriever, tests)
        result = write_questions(
            retriever, file, llm, count, filter=tests, seed=seed, progress=advance
        )
    show(result, as_json)
    if not result.earlier + result.written:
        note("error: no reply was of use; try another model")
        raise typer.Exit(1)
