"""Presets of `multicourse pretrain`."""
