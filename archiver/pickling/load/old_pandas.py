"""Read the pickles of older pandas as `pandas.read_pickle` does, through pandas' own code for that.

All of it is for names that the caller has trusted.
"""

from __future__ import annotations

import pickle
from types import SimpleNamespace
from typing import Any

from archiver.pickling.load.trust import Trust


def is_pandas(name: str) -> bool:
    return name.startswith("pandas.")


class FollowsMoves(Trust):
    """Finds what pandas has moved. The caller trusts the name that the file has."""

    def moved(self, module: str, name: str) -> tuple[str, str] | None:
        if not is_pandas(name) or self.renamed(name) != name:
            return None
        from pandas.compat.pickle_compat import _class_locations_map

        return _class_locations_map.get((module, name[len(module) + 1 :]))

    def resolve(self, module: str, name: str) -> Any:
        if found := self.moved(module, name):
            module, name = found[0], ".".join(found)
        return super().resolve(module, name)


def invoke(callee: Any, args: list[Any], kwargs: dict[str, Any] | None) -> Any:
    """Make a call of a stream. `kwargs` is None unless the call is one of `__new__`."""
    if kwargs or not is_pandas(f"{getattr(callee, '__module__', '')}."):
        return callee(*args) if kwargs is None else callee.__new__(callee, *args, **kwargs)
    from pandas.compat.pickle_compat import Unpickler

    stack = [callee, tuple(args)]
    opcode = pickle.REDUCE if kwargs is None else pickle.NEWOBJ
    Unpickler.dispatch[opcode[0]](SimpleNamespace(stack=stack, append=stack.append))
    return stack[-1]
