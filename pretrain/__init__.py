"""From raw text to an exported encoder."""
