"""Gymnasium's environments behind the batched protocol."""
