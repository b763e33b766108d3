"""Tasks, their examples and their metrics."""
