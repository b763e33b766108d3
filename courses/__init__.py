"""What is taught: corruptions, labels, the notebook and losses. Tensors in, tensors out.

The names in `multicourse.__all__` are the stable interface for writing a course; see docs/courses.md.
"""
