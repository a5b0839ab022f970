"""A running server's worker, logs and metrics."""
