"""The library's version. The format has its own, in `container.manifest`."""

VERSION = "0.1.0"
