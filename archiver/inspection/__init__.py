"""Answers about an archive that need no trust and none of its libraries, as plain data."""
