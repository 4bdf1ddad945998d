"""Logged transitions: reading them from files, checking them and finding their episodes."""
