"""The filter language, and its masks over a segment's documents."""
