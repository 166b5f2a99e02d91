"""The `mcp` command."""

from hybrid_retriever.cli.options import FilterOption, IndexOption, open_retriever, parse_filters


def mcp_command(index: IndexOption, filter: FilterOption = None) -> None:
    """Serve an index to agents, over MCP on standard input and output.

    Its tools only read: search, context, get and describe. A call can narrow --filter but never
    widen it, and a document outside it looks like one that does not exist.

    \b
    Example:
      hybrid-retriever mcp --index kb --filter tenant=acme
    """
    from hybrid_retriever.integrations.mcp import mcp_server

    tests = parse_filters(filter)
    with open_retriever(index) as retriever:
        mcp_server(retriever, tests).run("stdio")
