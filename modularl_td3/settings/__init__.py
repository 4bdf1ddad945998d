"""Declaring, parsing and checking a setting. Knows no particular one, and imports no torch."""
