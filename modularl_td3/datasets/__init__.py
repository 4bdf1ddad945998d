"""Logged transitions: reading and checking them, finding their episodes, and fitting a run."""
