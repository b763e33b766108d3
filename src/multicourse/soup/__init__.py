"""Merging models into a soup, and choosing its weights by score."""
