"""The recipes of `pretrain --recipe`."""
