"""The commands. Each imports what it needs when it runs, so that `ls` starts quickly."""

import importlib

from archiver.cli.application import app

__all__ = ["app"]

# A module adds its commands as it is imported, and --help lists them in that order.
for _module in ("looking", "checking", "signing", "packing", "copying", "converting", "cleaning"):
    importlib.import_module(f"{__name__}.{_module}")
