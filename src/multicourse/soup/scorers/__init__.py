"""Scoring a model for a soup, on a corpus or on a task."""
