"""Tells which syntax a document is written in, from its origin or its id."""

from hybrid_retriever.documents import Document

MARKUPS = {"adoc": "asciidoc", "asciidoc": "asciidoc", "org": "org"}
LANGUAGE_ENDINGS = {
    "c": "c",
    "cpp": "cc cpp cu cxx h hh hpp",  # a header may be C or C++, and this grammar reads both
    "go": "go",
    "java": "java",
    "javascript": "cjs js jsx mjs",
    "python": "py pyi",
    "rust": "rs",
    "tsx": "tsx",
    "typescript": "cts mts ts",
}
LANGUAGES = {end: name for name, endings in LANGUAGE_ENDINGS.items() for end in endings.split()}


def syntax_of(document: Document) -> str:
    """A programming language, "markdown", "asciidoc", "org", "plain", or "" for no structure."""
    origin = document.origin
    _, dot, ending = (origin.path if origin else document.id).lower().rpartition(".")
    if not document.markup:
        return LANGUAGES.get(ending, "") if dot else ""
    if dot and ending in MARKUPS:
        return MARKUPS[ending]
    return "plain" if origin and origin.format in ("text", "rst") else "markdown"
