"""A trained policy: its file, loading, export and video."""
