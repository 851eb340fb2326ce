"""Give public classes and functions the paths by which users import them.

A pickle names a class by its `__module__`, and what a stored pickle names can never move.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")
_PACKAGE = __name__.partition(".")[0]
_LASTING = {f"{_PACKAGE}.errors", f"{_PACKAGE}.kinds"}


def public(package: str) -> Callable[[_T], _T]:
    def publish(definition: _T) -> _T:
        definition.__module__ = package
        return definition

    return publish


def is_private(module: str, qualified_name: str) -> bool:
    """Whether a name is one of ours that a later release may drop. Its module must be imported."""
    if module.partition(".")[0] != _PACKAGE or module in _LASTING:
        return False
    return qualified_name.partition(".")[0] not in getattr(sys.modules.get(module), "__all__", ())
