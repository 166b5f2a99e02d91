"""The dense leg: encoders and FAISS."""
