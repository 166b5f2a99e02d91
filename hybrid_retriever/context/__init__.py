"""What follows fusion: reranking, diversity and packing to a token budget."""
