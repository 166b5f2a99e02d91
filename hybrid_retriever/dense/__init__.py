"""The dense leg: cosine search in FAISS."""
