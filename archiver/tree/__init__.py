"""The tree of a saved object: what is at each key, and how to reach its bytes."""
