"""An index's files: the catalogue, segments and snapshots."""
