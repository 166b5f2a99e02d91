"""Models compiled for ONNX Runtime, for encoders and rerankers alike."""
