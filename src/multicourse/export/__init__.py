"""`multicourse export`: a checkpoint as a model, or a model in a form for serving."""
