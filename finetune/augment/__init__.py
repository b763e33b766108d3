"""Easy data augmentation (Wei and Zou 2019), as a command and during fine-tuning."""
