"""Adapters for LangChain, LlamaIndex, Haystack and MCP. Each module needs its own extra."""
