"""A query's way from the two legs to hits."""
