"""The commands that make an index ready to be served."""

from typing import Annotated

import typer

from hybrid_retriever.cli.common import IndexOption, open_retriever


def configure_command(
    index: IndexOption,
    keyword_fallback: Annotated[
        bool, typer.Option(help="While a hosted model is down, search by keywords and do not fail.")
    ],
) -> None:
    """Store a setting for every search of an index, by any process.

    \b
    Example:
      hybrid-retriever configure --index kb --keyword-fallback
    """
    with open_retriever(index) as retriever:
        retriever.configure(keyword_fallback=keyword_fallback)
    outcome = "fall back to keywords" if keyword_fallback else "fail"
    print(f"Searches {outcome} while a hosted model is down.")
