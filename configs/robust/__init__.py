"""Presets of `multicourse robust`."""
