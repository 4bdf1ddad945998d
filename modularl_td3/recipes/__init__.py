"""Settings, and the wiring that turns them into a run. The settings import no torch."""
