"""Networks and the modules that act with them."""
