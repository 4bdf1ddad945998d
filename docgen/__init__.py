"""Generates the manual's reference pages from the code, and adapts the manual to MkDocs."""
