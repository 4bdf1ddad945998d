"""The algorithms, each as its settings, wiring and presets."""
