"""Gymnasium's classic-control tasks in plain PyTorch, one task a file."""
