"""JAX arrays and random keys. Their bytes are stored as those of NumPy arrays are."""
