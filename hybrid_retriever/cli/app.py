"""Runs a command line. Each command imports what it needs only when it runs."""

import contextlib
import gc
import io
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

import typer

from hybrid_retriever.calls import READING_CALLS
from hybrid_retriever.cli.help import SectionedCommand, SectionedGroup, help_text
from hybrid_retriever.cli.options import typer_command
from hybrid_retriever.cli.output import NoteHandler, note
from hybrid_retriever.errors import HybridRetrieverError
from hybrid_retriever.parallel import limit_libraries

PROGRAM = "hybrid-retriever"
# The command `name` is the function `name_command` of its module. Other reading calls get theirs
# from `reading_command`.
COMMANDS = {
    "indexing": ["index", "forget"],
    "searching": ["search", "context", "explain"],
    "documents": ["list", "get", "delete"],
    "maintenance": ["info", "check", "compact", "save", "reindex"],
    "evaluation": ["questions", "eval", "tune", "compare"],
    "deployment": ["mcp", "prepare", "configure", "serve"],
}
MODULES = {name: module for module, names in COMMANDS.items() for name in names}
HELP = """Search by keywords and by meaning at once: BM25 and FAISS, merged by rank.

Each command has its own --help.

Examples:
  hybrid-retriever search "how do I reset it?" docs/
  hybrid-retriever index docs/ --index kb
  hybrid-retriever context "how do I reset it?" --index kb
"""
QUIET_LIBRARIES = {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_VERBOSITY": "error",
    "TRANSFORMERS_VERBOSITY": "error",
}
INTERRUPTED, PIPE_CLOSED = 130, 141  # as a shell reports those signals


def main() -> NoReturn:
    """Run the command in a process of its own."""
    gc.set_threshold(500_000)  # imports make many objects, and little garbage
    limit_libraries()
    for name, value in QUIET_LIBRARIES.items():
        os.environ.setdefault(name, value)
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):  # pipes carry UTF-8, whatever the locale
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="replace")
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
    logging.getLogger().addHandler(logging.NullHandler())
    log = logging.getLogger("hybrid_retriever")
    log.addHandler(NoteHandler())
    log.setLevel(logging.INFO)
    status = run(sys.argv[1:])
    with contextlib.suppress(OSError):
        sys.stderr.flush()
    os._exit(status)  # all is closed and flushed, and tearing down numba takes a tenth of a search


def run(arguments: Sequence[str]) -> int:
    """Run one command line, and return its exit status. Any failure is one line."""
    try:
        try:
            status = _app(arguments)(arguments or ["--help"], PROGRAM, standalone_mode=False)
        finally:
            sys.stdout.flush()
        return status or 0
    except (KeyboardInterrupt, typer.Abort):
        return INTERRUPTED
    except (BrokenPipeError, SystemExit):  # Typer turns the first into the second
        return PIPE_CLOSED
    except Exception as error:
        if os.environ.get("HYBRID_RETRIEVER_TRACEBACK"):
            raise
        note(f"error: {_describe(error)}")
        return getattr(error, "exit_code", 1)


def _app(arguments: Sequence[str]) -> typer.Typer:
    app = typer.Typer(
        cls=SectionedGroup,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback(help=help_text(HELP))(lambda: None)
    names = MODULES | READING_CALLS
    del names["ids"]  # which `list` prints
    for name in names.keys() & arguments[:1] or names:
        module = import_module(f"{__package__}.{MODULES.get(name, 'searching')}")
        own = getattr(module, f"{name}_command", None)
        text = own.__doc__ if own else READING_CALLS[name].summary
        register = app.command(name, cls=SectionedCommand, help=help_text(text))
        if name in arguments:
            register(typer_command(own or module.reading_command(name)))
        else:  # the list of commands needs only its help
            register(lambda: None)
    return app


def _describe(error: Exception) -> str:
    if isinstance(error, HybridRetrieverError):
        return error.in_command or str(error)
    if hasattr(error, "format_message"):  # a mistake in the command line
        command = getattr(getattr(error, "ctx", None), "command_path", PROGRAM)
        return f"{error.format_message()} See '{command} --help'."
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return f"{type(error).__name__}: {error} (set HYBRID_RETRIEVER_TRACEBACK=1 to see where)"
