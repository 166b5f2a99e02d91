"""Turns a sentence-transformers model into a quantised graph for ONNX Runtime."""
