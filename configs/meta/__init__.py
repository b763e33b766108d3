"""Presets of `multicourse meta`."""
