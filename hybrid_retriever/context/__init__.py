"""Packs hits into a budget of tokens."""
