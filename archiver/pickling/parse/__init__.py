"""Read a pickle stream into an inert graph, which imports nothing and runs no code."""
