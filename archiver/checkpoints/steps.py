"""The steps in a folder of checkpoints, as their manifests describe them.

There is no index file: a step exists when its archive has committed, whoever wrote it.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import closing, suppress
from datetime import datetime, timedelta, timezone
from functools import partial
from typing import Any, NamedTuple

from archiver.checks import malformed
from archiver.container.files.directory import read_manifest
from archiver.container.files.leftovers import collect_writes
from archiver.container.files.opening import OtherFile, OtherFolder, open_location
from archiver.container.files.removal import remove_archive
from archiver.container.files.write_ids import started, sweep, write_ids_in
from archiver.container.format import manifest
from archiver.errors import (
    ArchiveError,
    ArchiveNotFoundError,
    CorruptArchiveError,
    PathInUseError,
    UnsupportedVersionError,
    storage_errors,
)
from archiver.runtime.threads import run_all
from archiver.storage import StorageOptions, locate
from archiver.storage.base import Location

_NAME = re.compile(r"step-(\d{8}|[1-9]\d{8,18})")
_ABANDONED_SECONDS = 24 * 3600
_UNKNOWN = datetime.max.replace(tzinfo=timezone.utc)


def step_name(number: int) -> str:
    return f"step-{number:08d}"


class Step(NamedTuple):
    created: datetime
    number: int
    metrics: dict[str, float]
    nbytes: int | None = None
    """None if its manifest cannot be read. `created` is then a guess, on the late side."""

    @property
    def is_readable(self) -> bool:
        return self.nbytes is not None


def latest_of(steps: list[Step]) -> Step | None:
    """Return the last readable one of steps that are in the order of their commits."""
    return next((step for step in reversed(steps) if step.is_readable), None)


class StepFolder:
    def __init__(self, root: Location) -> None:
        self.root = root
        self._known: dict[str, Step] = {}
        self._uncommitted: list[int] = []

    def location(self, number: int) -> Location:
        return Location(self.root.storage, self.root.child(step_name(number)))

    def note(self, step: Step) -> None:
        self._known = {**self._known, step_name(step.number): step}

    def forget(self, numbers: Iterable[int]) -> None:
        names = set(map(step_name, numbers))
        self._known = {name: step for name, step in self._known.items() if name not in names}

    def steps(self, *, cached: bool = False) -> list[Step]:
        """Return the committed steps in the order of their commits.

        With `cached`, only steps that are new to this object have their manifests read.
        """
        with storage_errors(self.root.url, "list the checkpoints"):
            names = self.root.storage.entries(self.root.path)
            self._check_root(names)
            before = self._known if cached else {}
            known = {name: before[name] for name in before.keys() & names.keys()}
            matches = map(_NAME.fullmatch, names.keys() - known.keys())
            new = [int(match[1]) for match in matches if match]
            run_all((partial(self._read, n, known) for n in new), self.root.storage.threads)
        self._known, self._uncommitted = known, [n for n in new if step_name(n) not in known]
        return sorted(known.values())

    def _check_root(self, names: dict[str, int | None]) -> None:
        is_file = not names and self.root.storage.kind(self.root.path) == "file"
        if is_file or (manifest.NAME in names and write_ids_in(self.root)):
            raise PathInUseError(
                f"{self.root.url}: this is {'a file' if is_file else 'one archive'}, not a folder "
                "of checkpoints. Name the folder that holds the steps, or use archiver.load."
            )

    def _read(self, number: int, into: dict[str, Step]) -> None:
        location = self.location(number)
        try:
            container = open_location(location)
            if isinstance(container, OtherFolder):
                return
            if isinstance(container, OtherFile):
                container.file.close()
                raise CorruptArchiveError
            with closing(container):
                step = _described(
                    number, manifest.decode(container.manifest, location.url), location
                )
        except ArchiveNotFoundError:
            return
        except (CorruptArchiveError, UnsupportedVersionError):
            step = _unreadable(number, location)
        into[step_name(number)] = step

    def lost(self) -> list[Step]:
        """Return the steps that, at the last listing, had committed once but had no manifest."""
        with storage_errors(self.root.url, "list the checkpoints"):
            places = {number: self.location(number) for number in self._uncommitted}
            marked = (
                n for n, at in places.items() if at.storage.kind(at.child(manifest.VERSION_NAME))
            )
            return [_unreadable(number, places[number]) for number in marked]

    def remove(self, number: int) -> None:
        location = self.location(number)
        with storage_errors(location.url, "remove the checkpoint"):
            remove_archive(location)
        self.forget([number])

    def sweep(self) -> None:
        """Remove what dead writers left of the steps that the last listing found uncommitted."""
        for number in self._uncommitted:
            with suppress(OSError, ArchiveError):  # It is tried again after the next save.
                _sweep_step(self.location(number))


def describe_steps(path: Any, storage_options: StorageOptions = None) -> list[dict[str, Any]]:
    """Return a folder's steps in numeric order, as JSON values."""
    steps = StepFolder(locate(path, storage_options)).steps()
    latest = latest_of(steps)
    reports = []
    for step in sorted(steps, key=lambda step: step.number):
        reports.append({"step": step.number, "metrics": step.metrics, "latest": step is latest})
        if step.is_readable:
            reports[-1].update(created=step.created.isoformat(), nbytes=step.nbytes)
    return reports


def _described(number: int, found: manifest.Manifest, location: Location) -> Step:
    with malformed(location.url, manifest.NAME):
        created = datetime.fromisoformat(found.content.created.removesuffix("Z"))
    metrics = found.content.metrics or {}
    return Step(created.replace(tzinfo=timezone.utc), number, metrics, sum(found.parts.values()))


def _unreadable(number: int, location: Location) -> Step:
    times = filter(None, map(started, write_ids_in(location)))
    return Step(max((time + timedelta(seconds=1) for time in times), default=_UNKNOWN), number, {})


def _sweep_step(location: Location) -> None:
    if location.storage.is_link(location.path):
        return
    sweep(location, lambda _: read_manifest(location) is not None)
    list(collect_writes(location, _ABANDONED_SECONDS, dry_run=False))  # Where there are no locks.
    if list(location.storage.entries(location.path)) == [manifest.VERSION_NAME]:
        location.storage.delete(location.child(manifest.VERSION_NAME))
    location.storage.remove_folder(location.path)
