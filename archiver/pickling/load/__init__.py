"""Open an archive's stream, check the caller's trust, and build its objects."""
