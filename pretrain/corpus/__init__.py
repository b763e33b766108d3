"""From raw text to memory-mapped tokens."""
