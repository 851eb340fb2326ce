"""Find the latest step that every rank can read, skipping damaged steps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from archiver.checkpoints.ranks import Ranks
from archiver.checkpoints.steps import Step, StepFolder
from archiver.errors import (
    AlteredError,
    ArchiveError,
    ArchiveNotFoundError,
    CorruptArchiveError,
    RefusedError,
    StorageError,
    UsageError,
    printable,
)
from archiver.storage.base import ColdStorageError

_T = TypeVar("_T")


class _Setback(NamedTuple):
    damage: str | None
    """None if a running job has replaced the step, or removed it for a newer one."""
    is_cold: bool = False
    """Whether the step is only out of reach, in a storage class such as Glacier."""


class Recovery(Generic[_T]):
    """On several ranks, `read` must raise if the step is no longer the one that was listed.

    Otherwise two ranks could read two different saves of one step.
    """

    def __init__(self, folder: StepFolder, ranks: Ranks, read: Callable[[Step], _T]) -> None:
        self._folder, self._ranks, self._read = folder, ranks, read
        self._damaged: dict[Step, str] = {}
        self._cold: set[Step] = set()
        self._first_error: ArchiveError | None = None
        self.warnings: list[str] = []

    def run(self, only: int | None, *, is_signed: bool) -> tuple[int, _T] | None:
        """Return a step and what `read` gave for it, or None if nothing was ever saved.

        With `only`, no other step is tried.
        """
        ranks, damaged, steps = self._ranks, self._damaged, self._list(only)
        while step := next((each for each in reversed(steps) if each not in damaged), None):
            result = self._attempt(step)
            outcomes = ranks.gather(result if isinstance(result, _Setback) else None)
            setbacks = ranks.broadcast({rank: each for rank, each in enumerate(outcomes) if each})
            if not setbacks and not isinstance(result, _Setback):
                self.warnings = [
                    f"step {bad.number} {'cannot be read' if bad in self._cold else 'is damaged'}, "
                    f"so step {step.number} was loaded instead. {why}"
                    for bad, why in damaged.items()
                    if bad in steps
                ]
                return step.number, result
            del result
            rank = min(setbacks, key=lambda rank: setbacks[rank].damage is not None)
            if damage := setbacks[rank].damage:
                damaged[step] = damage + f" (Rank {rank} found this.)" * (ranks.size > 1)
                self._cold |= {step} if setbacks[rank].is_cold else set()
            elif step in (steps := self._list(only)) and rank:
                raise StorageError(
                    f"{self._folder.root.url}: rank {rank} does not see step {step.number} as rank "
                    "0 does. Use a URL, or a disk that all ranks share."
                )
        if self._cold:
            raise ColdStorageError(next(why for bad, why in damaged.items() if bad in self._cold))
        if damaged:
            numbers = ", ".join(str(bad.number) for bad in damaged)
            start = f"{self._folder.root.url}: every checkpoint is damaged (steps {numbers})."
            cause = next(iter(damaged.values()))
            raise (AlteredError if is_signed else CorruptArchiveError)(
                f"{start} The latest: {cause}" if only is None else cause
            ) from self._first_error
        return None

    def _list(self, only: int | None) -> list[Step]:
        asked = self._ranks.gather(only)
        if len(set(asked)) > 1:
            raise UsageError(
                f"{self._folder.root.url}: the ranks ask for different steps: {printable(asked)}. "
                "Pass the same step on every rank."
            )
        steps = self._folder.restorable() if asked else []
        wanted = [step for step in steps if only in (None, step.number)]
        if asked and not wanted and only is not None:
            raise self._folder.no_such_step(only, [step.number for step in steps])
        return self._ranks.broadcast(wanted)

    def _attempt(self, step: Step) -> _T | _Setback:
        try:
            return self._read(step)
        except ArchiveError as error:
            if self._folder.has_changed(step):
                return _Setback(None)
            is_cold = isinstance(error, ColdStorageError)
            if not is_cold and not _is_damage(error, step):
                raise
            self._first_error = self._first_error or error
            return _Setback(str(error), is_cold)


def _is_damage(error: ArchiveError, step: Step) -> bool:
    if isinstance(error, ArchiveNotFoundError):
        return not step.is_readable  # It has lost its manifest.
    return isinstance(error, CorruptArchiveError) and not isinstance(error, RefusedError)
