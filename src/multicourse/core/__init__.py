"""What every stage shares: settings, files, models, the training loop."""
