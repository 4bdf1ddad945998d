"""Simulators in the style of Isaac Lab, mjlab and ManiSkill: a whole batch, tensors in and out."""
