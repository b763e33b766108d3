"""Checking, on the user's own devices, that pretraining and fine-tuning get the right gradients."""
