"""Text, tables, atomic files and the hub."""
