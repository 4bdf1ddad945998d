"""TD3 and its relatives as TorchRL components."""
