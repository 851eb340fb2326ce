"""Keep the objects of a profile empty until their state is complete and has passed its checks.

A stream can share a list or an array between two objects, and change it after the first has been
made. It can also hand an object to a rule of the allow-list, which might call its methods. So an
object gets its state as late as possible: when the build ends, or when trusted code may need it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from archiver import kinds
from archiver.checks import require
from archiver.codecs.core.loader import Loader
from archiver.codecs.core.rules import NO_VALUE, Rule
from archiver.errors import ArchiveError, RefusedError, UntrustedError, printable

Finish = Callable[[Any, Any, "Review"], None]
"""`finish(obj, state, review)` checks a state and sets it. The state is None if there was none."""

_SETTERS = {kinds.PREFIX + name for name in ("numpy_fill", "numpy_attributes", "scipy_attributes")}
"""The rules of the allow-list that can change a value which a checked object holds."""


class Review:
    """The objects of profiles in one load."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._blank: dict[int, tuple[Any, Finish]] = {}
        self._ready: list[tuple[Any, Finish, Any]] = []
        """In the order in which their states were complete, so parts come before their owners."""
        self._trusted: dict[int, Any] = {}
        self._again: list[tuple[Any, Finish, Any]] | None = []
        """The checks to repeat when the build ends. It is None while they run."""
        self._functions: set[int] = set()
        self._frozen: dict[int, Any] = {}
        self.seen: dict[Any, Any] = {}
        """A memo for the checks. It is emptied whenever the stream could have changed a value."""

    def rule(
        self, make: Callable[..., Any], finish: Finish, value: Any = NO_VALUE, pairs: bool = False
    ) -> Rule:
        """Return a rule whose call is `make(*args)`, and whose state goes to `finish` later."""

        def build(loader: Loader, *args: Any) -> Any:
            obj = make(*args)
            self._blank[id(obj)] = obj, finish
            return obj

        return Rule(build, value, self._keep_state, pairs=pairs)

    def function(self, function: Any) -> Rule:
        """Return a rule for a function that a model may hold, and that a load never calls."""
        self._functions.add(id(function))
        return Rule(value=function)

    def _keep_state(self, loader: Loader, obj: Any, state: Any) -> Any:
        self._ready.append((*self._blank.pop(id(obj)), state))
        return obj

    def trust(self, value: Any) -> None:
        """Record a class or function that the caller trusts by name, or what it returned."""
        self._trusted[id(value)] = value

    def trusts(self, value: Any) -> bool:
        return id(value) in self._trusted or id(type(value)) in self._trusted

    def settle(self, *, last: bool = False) -> None:
        """Check and set the states that are complete. `last` says that the build has ended."""
        ready, self._ready = self._ready, []
        if last:
            ready += [(obj, finish, None) for obj, finish in self._blank.values()]
            ready += self._again or ()
            self._blank, self._again = {}, None
        try:
            for obj, finish, state in ready:
                finish(obj, state, self)
        except (ArchiveError, ImportError, MemoryError, Warning):
            raise
        except Exception as error:
            cause = f"it has no {error}" if type(error) is KeyError else error
            raise RefusedError(
                f"{self._loader.url}: a {type(obj).__name__} fails the checks of its profile: "
                f"{printable(cause, 400)}.{self._loader.version_note()} If you trust the writer, "
                "pass trusted=True."
            ) from error
        finally:
            self.seen = {}
            if last:
                self._again = []

    def repeat(self, check: Finish, obj: Any, state: Any) -> None:
        """Run a check again when the build ends, if the stream can change a value before then."""
        if self._again is not None:
            self._again.append((obj, check, state))

    def freeze(self, value: Any) -> None:
        """Keep the later dumps of the stream from changing an array or a sparse matrix."""
        if self._again is None:
            owner = _owner(value)
            self._frozen[id(owner)] = owner

    def guarded(self, name: str, rule: Rule) -> Rule:
        """Return a rule of the allow-list, made to refuse frozen values and a profile's functions.

        Some of those rules call any function, since without a profile it must have been trusted.
        """
        if (unguarded := rule.build) is None:
            return rule
        is_setter = name in _SETTERS

        def build(loader: Loader, *args: Any) -> Any:
            require(self._functions.isdisjoint(map(id, args)), "it is given a function")
            if is_setter:
                require(id(_owner(args[0])) not in self._frozen, "it changes a checked model")
            return unguarded(loader, *args)

        return replace(rule, build=build)

    def untrusted(self, name: str, where: str) -> UntrustedError:
        """Return the error for a name that the profile allows only for other uses."""
        return UntrustedError(
            f"{self._loader.url}: loading would use {name} {printable(where, 120)}, where the "
            "profile does not allow it. If you know what it can do with any arguments, list it "
            "in trusted=[...].",
            [name],
        )


def _owner(value: Any) -> Any:
    """Return the array that owns the memory of a view, or else the value itself."""
    while hasattr(type(value), "__array_interface__") and hasattr(value.base, "base"):
        value = value.base
    return value
