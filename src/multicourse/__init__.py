"""multicourse."""
