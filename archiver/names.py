"""The names by which pickles refer to classes: our public ones, and those of the running script.

A name in a stored pickle can never move. So we store our classes under the paths by which users
import them, such as `archiver.federation.Party`, and not under the modules that define them.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from functools import reduce
from typing import Any, TypeVar

_T = TypeVar("_T")
_PACKAGE = __name__.partition(".")[0]
_LASTING = {f"{_PACKAGE}.errors", f"{_PACKAGE}.kinds"}

_public_modules: dict[tuple[str, str], str] = {}
"""For the defining module and the name of each public class, the package that exports it."""
_public_classes: set[int] = set()
"""Their ids, since a user's metaclass may not be hashable."""
_renaming = threading.RLock()
_renamed: dict[type, tuple[str, set[object]]] = {}
"""For each class that is being pickled: its defining module, and the picklers at work."""


def public(package: str) -> Callable[[_T], _T]:
    """Mark a class or a function as one that `package` exports."""

    def publish(definition: Any) -> Any:
        if isinstance(definition, type):  # `inspect` finds a class's source by its `__module__`.
            _public_modules[definition.__module__, definition.__qualname__] = package
            _public_classes.add(id(definition))
        else:
            definition.__module__ = package
        return definition

    return publish


def module_of(cls: type) -> str:
    """Return the module by which our pickles name a class."""
    return _public_modules.get((module := str(cls.__module__), cls.__qualname__), module)


def public_name(name: str) -> str:
    """Return the public form of a dotted name, if it is that of one of our public classes."""
    module, _, last = name.rpartition(".")
    return f"{_public_modules[module, last]}.{last}" if (module, last) in _public_modules else name


def use_public_name(cls: type, pickler: object) -> None:
    """Make pickle write a class's public name, until `restore_names` is called.

    pickle reads the name from `__module__`, and has no hook to supply another.
    """
    if id(cls) in _public_classes:
        with _renaming:
            _renamed.setdefault(cls, (cls.__module__, set()))[1].add(pickler)
            cls.__module__ = module_of(cls)


def restore_names(pickler: object) -> None:
    if _renamed:
        with _renaming:
            for cls, (module, picklers) in list(_renamed.items()):
                picklers.discard(pickler)
                if not picklers:
                    cls.__module__ = module
                    del _renamed[cls]


def is_private(module: str, qualified_name: str) -> bool:
    """Whether a name is one of ours that a later release may drop. Its module must be imported."""
    if module.partition(".")[0] != _PACKAGE or module in _LASTING:
        return False
    return qualified_name.partition(".")[0] not in getattr(sys.modules.get(module), "__all__", ())


def find_in_main(qualified_name: str) -> type | None:
    """Return the running script's class of that name. No attribute hook is run to find it."""
    found = _look_up_in_main(qualified_name)
    return found if isinstance(found, type) else None


def is_in_main(definition: Any) -> bool:
    """Whether a class or a function is what the running script means by its name."""
    if getattr(definition, "__module__", None) != "__main__":
        return False
    found = _look_up_in_main(definition.__qualname__)
    return definition is (found.__func__ if type(found) is staticmethod else found)


def _look_up_in_main(qualified_name: str) -> Any:
    return reduce(
        lambda owner, name: vars(owner).get(name) if isinstance(owner, type) else None,
        qualified_name.split(".")[1:],
        vars(sys.modules["__main__"]).get(qualified_name.partition(".")[0]),
    )
