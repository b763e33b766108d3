"""The commands around a pretraining run."""
