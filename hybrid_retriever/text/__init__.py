"""Analysis and chunking."""
