"""Return against wall time, for our recipes and SBX's."""
