"""Collectors: they run a policy in environments and return batches of transitions."""
