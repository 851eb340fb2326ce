"""The records of format 2.0, and how the manifest and each chunk are encoded. No I/O."""
