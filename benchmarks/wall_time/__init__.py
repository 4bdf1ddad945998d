"""Return against wall time, for our recipes, SBX and Stable-Baselines3."""
