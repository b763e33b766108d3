"""One encoder trained on several tasks, with a head for each. Meta-learning builds on the same parts."""
