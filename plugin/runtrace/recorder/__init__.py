"""Records runs and spans in a host, and encodes them."""
