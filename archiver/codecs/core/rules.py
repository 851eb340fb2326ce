"""What a name on the allow-list may do. A stream never gets hold of the real callable."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from archiver import kinds
from archiver.checks import require
from archiver.codecs.core import registry, table
from archiver.codecs.core.loader import Loader
from archiver.errors import UntrustedError, printable

NO_VALUE: Any = object()


@dataclass(frozen=True)
class Rule:
    """The ways in which a stream may use one allowed name. Any other use is refused.

    A function here gets arguments of any type that the allow-list can make. It must not import,
    call an argument, change anything shared, or touch memory that it has not checked.
    """

    build: Callable[..., Any] | None = None
    """`build(loader, *args)` runs instead of a call of the name."""
    value: Any = NO_VALUE
    """What the name means where it is only referred to, as in `defaultdict(list)`."""
    set_state: Callable[[Loader, Any, Any], Any] | None = None
    """`set_state(loader, obj, state)` runs instead of pickle's BUILD, and returns the object."""
    items: bool = False
    """Whether the result takes list items."""
    pairs: bool = False
    """Whether the result takes dict items."""


@cache
def rule_for(name: str) -> Rule:
    """Return the rule for a name that is in `table.ALLOWED`."""
    return registry.module(table.ALLOWED[name]).RULES[name]


def kind_rules(**builders: Callable[..., Any]) -> dict[str, Rule]:
    return {kinds.PREFIX + name: Rule(build) for name, build in builders.items()}


def expect(value: Any, *types: type) -> Any:
    """Return the value, if it is exactly of one of the types."""
    if type(value) not in types:
        wanted = " or ".join(cls.__name__ for cls in types)
        raise ValueError(f"expected {wanted}, not {type(value).__name__}")
    return value


def instance(value: Any, cls: type) -> Any:
    """Return the value, if it is of the class or of a subclass."""
    require(isinstance(value, cls), f"expected {cls.__name__}, not {type(value).__name__}")
    return value


def check_attributes(loader: Loader, obj: Any, attributes: Any) -> None:
    """Refuse attributes that could change how an object behaves.

    Libraries act on special attributes such as `__array_interface__`, which points to raw memory.
    And if an attribute replaced a method with a class, a rule that calls the method would call that
    class.
    """
    for name, value in expect(attributes, dict).items() if loader.restricted else ():
        if isinstance(name, str) and (
            name[:2] == name[-2:] == "__" or (callable(value) and hasattr(type(obj), name))
        ):
            raise UntrustedError(
                f"{loader.url}: an object has the attribute {printable(name, 80)}, which could "
                "change how other code treats it. If you trust the writer, pass trusted=True."
            )


def set_attributes(loader: Loader, obj: Any, attributes: Any) -> Any:
    """Fill an instance's `__dict__`, and return the instance."""
    check_attributes(loader, obj, attributes)
    vars(obj).update(attributes)
    return obj


def pickles_like(cls: type, base: type) -> bool:
    """Whether a subclass leaves pickling to its base, so that the base's codec can save it."""
    hooks = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")
    return all(getattr(cls, hook, None) is getattr(base, hook, None) for hook in hooks)
