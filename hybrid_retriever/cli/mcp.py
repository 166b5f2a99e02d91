"""The `mcp` command."""

from hybrid_retriever.cli.common import FilterOption, IndexOption, open_retriever, parse_filters


def mcp_command(index: IndexOption, filter: FilterOption = None) -> None:
    """Serve an index to agents: search, context and get, over MCP on standard input and output.

    It is read-only. A call can narrow --filter but never widen it, and a document outside it
    looks like one that does not exist.

    \b
    Example:
      hybrid-retriever mcp --index kb --filter tenant=acme
    """
    from hybrid_retriever.integrations.mcp import mcp_server

    with open_retriever(index) as retriever:
        mcp_server(retriever, parse_filters(filter)).run("stdio")
