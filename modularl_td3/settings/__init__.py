"""The settings in their groups, and how one is declared and checked. Nothing here needs torch."""
