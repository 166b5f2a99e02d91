"""The keyword leg: BM25 over array postings."""
