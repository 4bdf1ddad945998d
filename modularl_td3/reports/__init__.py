"""Reading runs, and their statistics and plots."""
