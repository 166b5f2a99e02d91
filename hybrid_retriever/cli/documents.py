"""The commands that list, show and delete documents."""

import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hybrid_retriever.calls import Id, Option, Prefix, Where
from hybrid_retriever.cli.options import Index, Json, open_retriever
from hybrid_retriever.cli.output import counted, note, note_unknown_keys, print_json, show
from hybrid_retriever.errors import InputError
from hybrid_retriever.text.display import printable, text_table

if TYPE_CHECKING:
    from hybrid_retriever.filters.key_counts import MetadataKey
    from hybrid_retriever.retriever import HybridRetriever

EXAMPLES = 5  # ids or values that a line shows


def list_command(
    index: Index,
    filter: Where = None,
    prefix: Prefix = "",
    count: Annotated[bool, Option("Print only the number of documents.")] = False,
    keys: Annotated[bool, Option("Print the metadata keys that you can filter on.")] = False,
    json: Json = False,
) -> None:
    """Print documents' ids, in order. With --json, each line has an id, title and metadata.

    Examples:
      hybrid-retriever list --index kb --filter format=pdf
      hybrid-retriever list --index kb --keys
    """
    from hybrid_retriever.plain import plain

    if keys and (count or prefix):
        raise InputError(f"give {'--count' if count else '--prefix'} or --keys, not both")
    with open_retriever(index) as retriever:
        note_unknown_keys(retriever, filter)
        if count:
            print(
                sum(1 for _ in retriever.ids(filter, prefix)) if prefix else retriever.count(filter)
            )
        elif keys and json:
            print_json(retriever.metadata_keys(filter))
        elif keys:
            rows = map(_key_row, retriever.metadata_keys(filter))
            print(text_table(["key", "documents", "kinds", "values"], rows))
        elif json:
            for id in retriever.ids(filter, prefix):
                if fields := plain(retriever.get(id)):  # unless it was deleted since
                    print_json({name: fields[name] for name in ("id", "title", "metadata")})
        else:
            for id in retriever.ids(filter, prefix):  # a line break would make one id look like two
                print(printable(id).replace("\n", r"\n"))


def get_command(id: Id, index: Index, json: Json = False) -> None:
    """Print a document's text. With --json, all its fields, exactly as they are stored.

    Example:
      hybrid-retriever get docs/setup.md --index kb
    """
    with open_retriever(index) as retriever:
        document = retriever.get(id)
    if document is None:
        raise InputError(f"no document has the id {id!r}; `list` shows the ids")
    show(document if json else document.text.removesuffix("\n"), json)


def delete_command(
    index: Index,
    ids: Annotated[list[str] | None, typer.Argument(help="The ids of the documents.")] = None,
    filter: Where = None,
    yes: Annotated[bool, Option("Delete by filter without asking.")] = False,
) -> None:
    """Delete documents by id, or by filter.

    It deletes all of them or none. It refuses documents that came from files, because the next
    `index` would bring them back. Use `forget` for those.

    Examples:
      hybrid-retriever delete ticket-17 ticket-18 --index kb
      hybrid-retriever delete --filter tenant=acme --index kb
    """
    if bool(ids) == bool(filter):
        raise _nothing_deleted("give either ids or --filter")
    with open_retriever(index) as retriever:
        if missing := set(ids or ()) - retriever.present(ids or ()):
            raise _nothing_deleted(f"no document has the id {min(missing)!r}")
        if filter and not yes:
            ids, filter = _confirmed_ids(retriever, filter), None
        deleted = retriever.delete(ids, filter=filter)
        print(f"{counted(deleted, 'document')} deleted; the index has {len(retriever):,}.")


def _confirmed_ids(retriever: "HybridRetriever", filter: Any) -> list[str]:
    """The answer may take hours, so only what was offered, and still matches, is deleted."""
    if unknown := retriever.unknown_keys(filter):  # `delete` will get ids, and so cannot tell
        raise _nothing_deleted(f"no document has the key {unknown[0]!r}; check its spelling")
    if ids := list(retriever.ids(filter)):
        total, examples = counted(len(retriever), "document"), ", ".join(map(repr, ids[:EXAMPLES]))
        offer = f"filter matches {len(ids):,} of {total}, such as {examples}"
        if not sys.stdin.isatty():
            raise _nothing_deleted(f"the {offer}; add --yes to delete them")
        note(f"The {offer}.")
        if not typer.confirm("Delete them?", err=True):
            raise _nothing_deleted("the answer was no")
    return list(retriever.scoped(filter).present(ids))


def _nothing_deleted(cause: str) -> InputError:
    return InputError(f"{cause}; nothing was deleted")


def _key_row(key: "MetadataKey") -> list[object]:
    shown = [f"{value!s:.40}" for value in key.values[:EXAMPLES]]
    more = ["..."] if len(key.values) > EXAMPLES or not key.values else []
    return [key.key, key.documents, ", ".join(key.kinds), ", ".join(shown + more)]
