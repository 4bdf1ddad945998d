"""Starting a run from networks that are already trained."""
