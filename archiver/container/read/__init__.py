"""Read and verify chunks."""
