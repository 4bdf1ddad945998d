"""The training loop and what surrounds it: run folders, checkpoints, logging and reports."""
