"""What a reducer may do while the object is walked: hand out persistent ids, and plan stores."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Protocol, TypeVar

from archiver.container.format.records import StorePlan


class ViewCollector(Protocol):
    def plan(self, saver: Saver) -> None:
        """Add the stores for all that was collected, and complete its views."""


_C = TypeVar("_C", bound=ViewCollector)


class Saver:
    def __init__(self, min_bytes: int) -> None:
        self.min_bytes = min_bytes
        """Bulk below this size may stay in the stream."""
        self.url = ""
        """Of the archive, for the errors of stores that fail while they are written."""
        self.views: list[dict[str, Any]] = []
        self.modules: set[str] = set()
        """The modules that objects inside stores need, for the manifest's list of packages."""
        self.object_slots = 0
        """How many references a load makes room for before the stream has given them."""
        self.cleanup = ExitStack()
        """Closed when the stores of the current dump have been written, or have failed."""
        self._plans: list[StorePlan] = []
        self._store_count = 0
        self._collectors: dict[Callable[[], Any], Any] = {}

    def add_view(self, view: dict[str, Any]) -> int:
        """Return a persistent id for a view.

        A view is JSON, and may be completed until the dump ends. Its "store", if it has one, is
        the store's number. An outline shows its "type", "dtype", "shape", "columns" and "nbytes".
        Its "names" are those that objects inside the store need trusted.
        """
        self.views.append(view)
        return len(self.views) - 1

    def add_store(self, plan: StorePlan) -> int:
        """Return the number of a store, which is written when the walk is over."""
        self._plans.append(plan)
        return self.add_written_store()

    def add_written_store(self) -> int:
        """Return the number of a store that the writer already has. Such stores come first."""
        self._store_count += 1
        return self._store_count - 1

    def collector(self, make: Callable[[], _C]) -> _C:
        """Return this dump's one instance of a collector, for work that needs the whole walk."""
        found = self._collectors.get(make)
        if found is None:
            found = self._collectors[make] = make()
        return found

    def end_walk(self) -> list[StorePlan]:
        while self._collectors:
            self._collectors.pop(next(iter(self._collectors))).plan(self)
        plans, self._plans = self._plans, []
        return plans
