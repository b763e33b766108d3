"""Task models: their heads, and loading and saving them."""
