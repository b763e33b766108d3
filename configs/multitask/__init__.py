"""Presets of `multicourse multitask`."""
