"""Metadata's values, and their stored form."""
