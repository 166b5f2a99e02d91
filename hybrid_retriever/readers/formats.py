"""Which reader a file gets, and what is said when it fails."""

import functools
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

from hybrid_retriever.errors import InputError
from hybrid_retriever.extras import needs_extra
from hybrid_retriever.readers import prose, records, tables
from hybrid_retriever.readers.files import File, Items

CODE = """asm astro bash bat c cc cjs clj cmake cpp cs css cu cxx dart el elm erl ex exs f90 fish fs
go gradle graphql groovy h hh hpp hs java jl js jsx kt kts lisp lua m mjs ml mm nim nix php pl pm
proto ps1 py pyi pyx r rb rs scala scm scss sh sol sql svelte swift tex tf toml ts tsx v vb vue xml
yaml yml zig zsh dockerfile makefile"""
ENDINGS: dict[Callable[[File], Items], str] = {
    prose.read_text: "txt text adoc org authors changelog contributing license news readme",
    prose.read_markdown: "md markdown mdx qmd rmd",
    prose.read_rst: "rst",
    prose.read_code: CODE,
    prose.read_html: "html htm xhtml",
    prose.read_pdf: "pdf",
    prose.read_docx: "docx",
    records.read_json: "json",
    records.read_json_lines: "jsonl ndjson",
    tables.read_table: "csv tsv",
}
READERS = {ending: reader for reader, endings in ENDINGS.items() for ending in endings.split()}
# A reader's revision, which is raised when its output changes, and the converters that it uses.
# When either changes, the next sync reads that reader's files again.
VERSIONS: dict[Callable[[File], Items], tuple[int, list[str]]] = {
    tables.read_table: (2, []),
    records.read_json: (2, []),
    records.read_json_lines: (2, []),
    prose.read_html: (1, ["html-to-markdown"]),
    prose.read_pdf: (1, ["pypdfium2"]),
    prose.read_docx: (1, ["mammoth", "html-to-markdown"]),
}


def ending(path: Path) -> str:
    """The extension, or the whole of a name that has none, such as Makefile."""
    return path.name.rpartition(".")[2].lower()


def reader_version(path: Path) -> str:
    """Changes when the same file may be read differently."""
    reader = READERS.get(ending(path), prose.read_text)
    revision, converters = VERSIONS.get(reader, (1, []))
    return " ".join([reader.__name__, str(revision), *map(_installed_version, converters)])


@functools.cache
def _installed_version(library: str) -> str:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return "none"


def read_file(file: File) -> Items:
    """Never raises for a bad file: the error is the last item."""
    try:
        with needs_extra("files"):
            yield from READERS.get(ending(file.path), prose.read_text)(file)
        if file.guess:
            yield file.guess
    except InputError as error:
        yield error
    except OSError as error:
        yield InputError(error.strerror or str(error))
    except UnicodeError as error:
        yield InputError(
            f"it is not all {getattr(error, 'encoding', 'one encoding')}; "
            "name its encoding with --encoding"
        )
    except Exception as error:  # parsers fail on broken files in ways that none of them lists
        yield InputError(f"it is damaged, or not what its name says ({error!s:.200})")
