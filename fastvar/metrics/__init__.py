"""Tasks, per-video scores and their metrics."""
