"""The training loop and what watches it: evaluation, metrics, progress and checkpoints."""
