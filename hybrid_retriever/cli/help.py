"""Lays out `--help`, with the commands and their options grouped by task."""

import inspect
from collections.abc import Mapping
from typing import Any

from typer.core import TyperCommand, TyperGroup

# A name that no section has goes into the one that is empty here.
COMMAND_SECTIONS = {
    "Index": "index forget delete",
    "Search": "search context explain",
    "Read documents": "",
    "Serve": "serve mcp prepare",
    "Measure quality": "questions eval tune compare",
    "Maintain an index": "info save check compact reindex configure",
}
OPTION_SECTIONS = {
    "Arguments and options": "",
    "What to search for": "phrases history phrasings typos",
    "How to rank": "mode unit rerank reranker diversity boost rankings weights settings",
    "Which hits to drop": "max_per_document min_similarity min_rerank_score",
    "Which files to read": "exclude gitignore encoding",
    "Ids, metadata and links": "id_prefix metadata base_url",
    "Tables and JSON files": "text_columns title_column id_column keep_as_text notation",
    "Model and passages": "model language query_prompt document_prompt request_fields "
    "query_fields passage_tokens overlap",
}


class SectionedGroup(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        rows = {name: (name, each.get_short_help_str(100)) for name, each in self.commands.items()}
        _write_sections(formatter, COMMAND_SECTIONS, rows)


class SectionedCommand(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows = {each.name: each.get_help_record(ctx) for each in self.get_params(ctx)}
        _write_sections(formatter, OPTION_SECTIONS, rows)


def help_text(docstring: str) -> str:
    """Typer wraps each paragraph anew, unless it opens with a backspace."""
    return inspect.cleandoc(docstring).replace("\nExample", "\n\b\nExample")


def _write_sections(formatter: Any, sections: Mapping[str, str], rows: Mapping[Any, Any]) -> None:
    placed = " ".join(sections.values()).split()
    for title, names in sections.items():
        wanted = names.split() or [name for name in rows if name not in placed]
        if shown := [rows[name] for name in wanted if name in rows]:
            with formatter.section(title):
                formatter.write_dl(shown)
