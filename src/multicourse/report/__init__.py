"""One HTML page for the runs of any stage."""
