"""YAML presets. A preset holds only what differs from the defaults."""
