"""Presets of `multicourse pipeline`."""
