"""The catalogue, segments, snapshots and filters."""
