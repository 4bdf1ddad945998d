"""`train` and `resume`: settings in, a `Run` out."""
