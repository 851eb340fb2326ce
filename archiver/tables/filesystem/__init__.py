"""The folders and locks of a session."""
