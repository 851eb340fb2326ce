"""NumPy: arrays, their subclasses, dtypes, scalars and random generators."""
