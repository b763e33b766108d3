"""Every stage in turn, from one file."""
