"""Encrypt an archive to its recipients: their keys, and the part of the manifest that is hidden."""
