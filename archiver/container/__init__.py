"""Stores, chunks and the manifest, kept in a directory or a zip. Nothing here unpickles."""
