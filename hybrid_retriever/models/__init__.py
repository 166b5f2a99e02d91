"""Encoders, hosted models and rerankers, and the compiler that makes local ones fast."""
