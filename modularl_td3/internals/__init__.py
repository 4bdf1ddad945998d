"""The private names of other libraries that this package relies on, one module for each."""
