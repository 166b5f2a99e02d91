"""Turns a sentence-transformers model into a quantised graph for ONNX Runtime.

That runtime imports quickly, and its int8 kernels need neither bf16 nor VNNI, so one graph serves
every processor. No rule here knows a model by name.
"""
