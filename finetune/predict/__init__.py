"""The commands that run a task model or score its predictions."""
