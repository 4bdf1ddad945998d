"""The mathematics of TD3: its losses, target noise and soft update."""
