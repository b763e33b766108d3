"""Typed settings, and the commands that are made from them."""
