"""The profiles, and the names that each one covers. Asking for names imports no library."""

from __future__ import annotations

import importlib
from collections.abc import Collection
from functools import cached_property
from types import ModuleType


class Profile:
    """A reviewed list of one library's names. It goes in `trusted=`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.__module__ = "archiver.profiles"  # pickle looks the profile up there.

    def __repr__(self) -> str:
        return f"archiver.profiles.{self.name}"

    def __reduce__(self) -> str:
        return self.name

    @cached_property
    def names(self) -> frozenset[str]:
        return self._module("names").NAMES

    @cached_property
    def classes(self) -> frozenset[str]:
        """The names that are not functions or helpers which other objects may use too."""
        return self.names - self._module("names").SHARED

    @cached_property
    def rules(self) -> ModuleType:
        """The module with `rule(name, review)` and `objection(name)`. It imports the library."""
        return self._module("rules")

    def _module(self, part: str) -> ModuleType:
        return importlib.import_module(f"{__package__}.{self.name}.{part}")

    def is_own(self, name: str) -> bool:
        """Whether a name is the library's, and not one that it only uses, like `typing.Any`."""
        return name.startswith(f"{self.name}.")


PROFILES = {name: Profile(name) for name in ("omegaconf", "sklearn")}


def covering(missing: Collection[str]) -> dict[str, list[str]]:
    """Return the profiles that would help with untrusted names, and the names that each covers."""
    found = {}
    for name, profile in PROFILES.items():
        if any(profile.is_own(each) and each in profile.names for each in missing):
            found[name] = sorted(profile.names.intersection(missing))
    return found


def share(covered: Collection[str], missing: Collection[str]) -> str:
    return "all" if len(covered) == len(missing) else str(len(covered))


def dotted(owners: dict[str, str], prefix: str = "") -> frozenset[str]:
    """Return the full names for a table of modules, each with its names in one string."""
    return frozenset(
        f"{prefix}{owner}.{name}" for owner, names in owners.items() for name in names.split()
    )


def find(name: str) -> object:
    """Import one of a profile's names."""
    module, _, last = name.rpartition(".")
    try:
        return getattr(importlib.import_module(module), last)
    except AttributeError:
        raise ImportError(f"{module} has no {last}", name=name) from None
