"""DeepSpeed presets. Batch sizes, precision and clipping are filled in from the settings."""
