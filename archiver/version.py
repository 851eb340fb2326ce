"""The library's version. The format has its own, in `container.manifest`."""

VERSION = "1.1.0"
"""The version of archiver that is installed, as text."""
