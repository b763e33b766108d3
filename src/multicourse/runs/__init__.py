"""Runs: the driver, the training loop, the run folder, checkpoints and logs."""
