"""From documents to a commit."""
