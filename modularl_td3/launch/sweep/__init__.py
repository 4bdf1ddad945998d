"""`sweep`: seeds times a grid of settings, each run in a process of its own."""
