"""What a reducer may do while the object is walked: hand out persistent ids, and plan stores."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol, TypeVar

from archiver.container.format.records import View
from archiver.container.write.unordered import Plan


class ViewCollector(Protocol):
    """Collects views during the walk, for a codec that must see them all to plan their stores."""

    def plan(self, saver: Saver) -> None:
        """Add the stores for all that was collected, and complete the views."""


class NestedArchive(NamedTuple):
    """A zip archive that goes inside a store: a Table's values, or a block of a dask array."""

    data: bytes
    names: list[str]
    """The names that must be trusted to load it."""
    modules: list[str]


DumpNested = Callable[[Any, str], NestedArchive]
"""`dump_nested(value, where)`. `where` says what the value is a part of, for error messages."""

_C = TypeVar("_C", bound=ViewCollector)


class Saver:
    def __init__(self, url: str, min_bytes: int, dump_nested: DumpNested, is_nested: bool) -> None:
        self.url = url
        """The archive's URL, for the errors of stores that fail while they are written."""
        self.min_bytes = min_bytes
        """Bulk data below this size may stay in the stream."""
        self.dump_nested = dump_nested
        """This function can be pickled, so another process can call it."""
        self.is_nested = is_nested
        """Whether this dump is itself one that `dump_nested` makes."""
        self.views: list[View] = []
        self.modules: set[str] = set()
        """The modules that objects inside stores need, for the manifest's list of packages."""
        self.object_slots = 0
        """The total length of the arrays of objects, which a load allocates before filling them."""
        self.cleanup = ExitStack()
        """Closed when the stores of the current dump have been written, or have failed."""
        self._plans: list[Plan] = []
        self._store_count = 0
        self._collectors: dict[Callable[[], Any], Any] = {}

    def add_view(self, view: View) -> int:
        """Return a persistent id for a view. The view may be completed until the dump ends."""
        self.views.append(view)
        return len(self.views) - 1

    def add_store(self, plan: Plan) -> int:
        """Return the number of a store, which is written when the walk is over."""
        self._plans.append(plan)
        self._store_count += 1
        return self._store_count - 1

    def collector(self, make: Callable[[], _C]) -> _C:
        """Return this dump's one instance of a collector."""
        found = self._collectors.get(make)
        if found is None:
            found = self._collectors[make] = make()
        return found

    def end_walk(self) -> list[Plan]:
        while self._collectors:
            self._collectors.pop(next(iter(self._collectors))).plan(self)
        plans, self._plans = self._plans, []
        return plans
