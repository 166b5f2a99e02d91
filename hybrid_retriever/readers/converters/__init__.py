"""Formats that are not plain text, to Markdown. Most need the extra `files`."""
