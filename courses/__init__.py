"""What is taught: one file for each course and each auxiliary loss, the schedules, and the notebook.

The names in `multicourse.__all__` are the stable interface for writing a course; see docs/method.md.
"""
