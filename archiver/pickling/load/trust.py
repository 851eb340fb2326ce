"""Decide which names a load may use, and find what the trusted ones mean.

Invariant: a name is imported only if the caller trusted it, letter for letter, or trusted all,
or passed a profile that lists it.
"""

from __future__ import annotations

import importlib
import pickle
import sys
from collections.abc import Iterable, Mapping
from functools import reduce
from types import ModuleType
from typing import Any

from archiver import kinds
from archiver.arguments import argument
from archiver.checks import UPGRADE
from archiver.codecs.core import rules, table
from archiver.codecs.core.rules import Rule
from archiver.errors import (
    MissingLibraryError,
    UnsupportedVersionError,
    UntrustedError,
    UsageError,
    printable,
)
from archiver.names import find_in_main, public_name
from archiver.pickling.load.classes import stand_in
from archiver.pickling.profiles.catalog import PROFILES, Profile, covering, share

Trusted = bool | str | type | Profile | Iterable[Any]

_MOST_NAMES_SHOWN = 30


class NotInScriptError(ImportError):
    """The running script lacks a name. The caller, who knows the path, raises `explained`."""

    def explained(self, url: str) -> MissingLibraryError:
        name = printable(self, 120)
        error = MissingLibraryError(
            f"{url}: loading needs {name} from the script that wrote this, and __main__ has no "
            f"{name} here. Only its name was saved, as pickle does. Define or import it in this "
            f"script, pass rename={{'__main__.{name}': ...}}, or select= a part that does not "
            "need it."
        )
        error.name = f"__main__.{str(self).partition('.')[0]}"
        return error


def _canonical(name: str) -> str:
    """A script's classes are in `__mp_main__` when multiprocessing runs it again."""
    if name.startswith("__mp_main__."):
        return f"__main__.{name.partition('.')[2]}"
    return public_name(name)


def _name_of(definition: Any, option: str = "trusted") -> str:
    name = getattr(definition, "__qualname__", None) or getattr(definition, "__name__", None)
    if not isinstance(name, str):
        raise UsageError(
            f"{argument(option)} takes classes, functions and dotted names, and not a "
            f"{type(definition).__name__}."
        )
    return _canonical(f"{pickle.whichmodule(definition, name)}.{name}")  # type: ignore[attr-defined]


def _dotted(entry: Any, option: str) -> str:
    if isinstance(entry, ModuleType) and entry.__name__ == "archiver.profiles":
        raise UsageError(
            f"{argument(option)} has the module archiver.profiles. Pass one profile in it, such as "
            "archiver.profiles.sklearn."
        )
    if not isinstance(entry, str):
        return _name_of(entry, option)
    if option == "trusted" and entry in PROFILES:
        raise UsageError(
            f"{argument(option)} has {entry!r}, which is not the name of a class or function. "
            f"For the profile, pass {argument(option, [PROFILES[entry]])}."
        )
    if "*" in entry or "." not in entry:
        raise UsageError(
            f"{argument(option)} has {entry!r}. Name each class or function in full, as in "
            "'package.module.Class'. There are no wildcards."
        )
    return _canonical(entry)


def is_by_value(name: str) -> bool:
    """Whether a name is one by which cloudpickle rebuilds code."""
    return name.startswith("cloudpickle.")


def listed(trusted: Trusted | None) -> Any:
    """Return True, or the entries as a list, which can be read more than once."""
    if trusted is None or isinstance(trusted, bool):
        return trusted or []
    is_one = isinstance(trusted, str | type) or not isinstance(trusted, Iterable)
    return [trusted] if is_one else list(trusted)  # type: ignore[arg-type]


class Trust:
    def __init__(
        self,
        trusted: Trusted = (),
        rename: Mapping[str, Any] | None = None,
        withheld: frozenset[str] = frozenset(),
    ) -> None:
        self.everything, self._withheld = trusted is True, withheld
        if rename is not None and not isinstance(rename, Mapping):
            raise UsageError("rename= must be a dict: {'old.module.Class': 'new.module.Class'}.")
        entries, rename = [] if self.everything else listed(trusted), rename or {}
        self.profiles = [entry for entry in entries if isinstance(entry, Profile)]
        entries = [entry for entry in entries if not isinstance(entry, Profile)]
        self._names = {_dotted(entry, "trusted") for entry in entries}
        self._renames = {_dotted(a, "rename"): _dotted(b, "rename") for a, b in rename.items()}
        given = (*entries, *rename.values())
        self._objects = {_name_of(entry): entry for entry in given if not isinstance(entry, str)}

    def renamed(self, name: str) -> str:
        name = _canonical(name)
        return self._renames.get(name, name)

    def has_class(self, name: str) -> bool:
        """Whether a class of the writer's `__main__` is known here by name."""
        name = self.renamed(name)
        if not name.startswith("__main__.") or name in self._objects:
            return True
        return find_in_main(name.partition(".")[2]) is not None

    def rule(self, name: str) -> Rule | None:
        """Return the rule that stands in for a name, or None if the real thing is meant."""
        name = self.renamed(name)
        if name not in table.ALLOWED:
            return None
        # A concrete path from another system cannot be made here, however much it is trusted.
        always = name.startswith((kinds.PREFIX, "pathlib.")) or name in table.MOVED
        return rules.rule_for(name) if always or not self.everything else None

    def profile(self, name: str) -> Profile | None:
        """Return the profile whose rule stands in for a name that is not on the allow-list.

        A library's classes keep their checks even if the caller lists them too.
        """
        name = self.renamed(name)
        profile = self._covering(name)
        return None if profile and name in self._names and name not in profile.classes else profile

    def _covering(self, name: str) -> Profile | None:
        if name in self._withheld:
            return None
        found = (profile for profile in self.profiles if name in profile.names)
        return next((profile for profile in found if not profile.rules.objection(name)), None)

    def missing(self, names: Iterable[str]) -> list[str]:
        if self.everything:
            return []
        needed = {new for new in map(self.renamed, names) if new not in table.ALLOWED}
        if self.profiles:
            needed = {name for name in needed if not self._covering(name)}
        return sorted(name for name in needed if name not in self._names or is_by_value(name))

    def check(self, names: Iterable[str], url: str) -> None:
        names = list(names)
        for name in names:
            if name.startswith(kinds.PREFIX) and name not in table.ALLOWED:
                raise UnsupportedVersionError(
                    f"{url}: the archive holds a kind of object, {printable(name)}, that this "
                    f"archiver does not know. {UPGRADE}"
                )
        if missing := self.missing(names):
            advice = self._advice(missing)
            error = UntrustedError(f"{url}: {_explain(missing)}{advice}", missing)
            error._advice = advice
            raise error

    def _advice(self, missing: list[str]) -> str:
        """Say why a profile that was passed leaves names out, or which profile would help."""
        objections = {
            profile.rules.objection(name) or f"The profile allows {name} only for other uses."
            for profile in self.profiles
            for name in profile.names.intersection(missing)
        }
        return "".join(f" {each}" for each in sorted(objections) or _hints(missing))

    def imported(self, module: str, name: str) -> Any:
        """Return what a name means, if it is trusted and needs no import or hook. Else None."""
        new = self.renamed(name)
        if self.missing([name]) or (new != name and new not in self._objects):
            return None
        if new in self._objects:
            return self._objects[new]
        found: Any = sys.modules.get(module)
        for step in name[len(module) + 1 :].split("."):
            found = vars(found).get(step) if isinstance(found, ModuleType | type) else None
        return found

    def resolve(self, module: str, name: str) -> Any:
        """Import what a name means. The caller has checked that it is trusted."""
        new = self.renamed(name)
        if new in self._objects:
            return self._objects[new]
        if new == name:
            return _get(importlib.import_module(module), name[len(module) + 1 :].split("."))
        steps = new.split(".")
        for count in range(len(steps) - 1, 1, -1):  # Where does the module's name end?
            candidate = ".".join(steps[:count])
            try:
                return _get(importlib.import_module(candidate), steps[count:])
            except ModuleNotFoundError as error:
                if not f"{candidate}.".startswith(f"{error.name}."):
                    raise
        return _get(importlib.import_module(steps[0]), steps[1:])


def _get(module: Any, path: list[str]) -> Any:
    try:
        return stand_in(reduce(getattr, path, module))
    except AttributeError:
        if module is sys.modules["__main__"]:
            raise NotInScriptError(".".join(path)) from None
        message = f"{module.__name__} has no {'.'.join(path)}"
        raise ImportError(message, name=f"{module.__name__}.{path[0]}") from None


def _hints(missing: list[str]) -> list[str]:
    """Return a sentence for each profile that would cover some of the untrusted names."""
    if any(map(is_by_value, missing)):  # Then only full trust helps.
        return []
    return [
        f"{argument('trusted', [PROFILES[name]])} covers {share(covered, missing)} of these "
        "names, and checks what it loads."
        for name, covered in covering(missing).items()
    ]


def _explain(missing: list[str]) -> str:
    named = [printable(name, 120) for name in missing if not is_by_value(name)]
    shown = ", ".join(named[:_MOST_NAMES_SHOWN])
    if len(named) > _MOST_NAMES_SHOWN:
        shown += f" and {len(named) - _MOST_NAMES_SHOWN} more"
    if len(named) == len(missing):
        return (
            f"loading would use names that are not trusted: {shown}. If you know each of them, "
            "and what it can do with any arguments, list them in trusted=[...]. Or select= a "
            "part that is only data."
        )
    return (
        "the archive holds code that was pickled by value, such as a lambda or a local class"
        f"{f', and uses {shown}' if named else ''}. Loading runs that code, so it needs "
        "trusted=True: pass that only if you trust the writer. Or select= a part that is only data."
    )
