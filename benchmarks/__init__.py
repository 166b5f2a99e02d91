"""Speed and quality, beside the peers. Needs the `benchmarks` extra."""

import os

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("LANCEDB_LOG", "error")  # or each of its queries pays for two warnings
