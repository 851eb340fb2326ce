"""The steps in a folder of checkpoints, as their manifests describe them.

There is no index file: a step exists when its archive has committed, whoever wrote it.
"""

from __future__ import annotations

import operator
import os
import re
from collections.abc import Iterable
from contextlib import closing, suppress
from datetime import datetime, timedelta, timezone
from functools import partial
from typing import Any, NamedTuple

from archiver.checkpoints.per_rank import NAME_IN_STREAM
from archiver.checks import malformed
from archiver.container.encryption import envelope
from archiver.container.files.directory import read_manifest
from archiver.container.files.leftovers import collect_writes
from archiver.container.files.opening import OtherFile, OtherFolder, open_location
from archiver.container.files.removal import is_being_removed, remove_archive
from archiver.container.files.write_ids import started, sweep, write_ids_in
from archiver.container.format import manifest
from archiver.errors import (
    ArchiveChangedError,
    ArchiveError,
    ArchiveNotFoundError,
    CorruptArchiveError,
    DecryptionError,
    PathInUseError,
    UnsupportedVersionError,
    UsageError,
    shown,
    storage_errors,
)
from archiver.runtime.threads import run_all
from archiver.storage import StorageOptions, locate
from archiver.storage.base import ColdStorageError, Location

_NAME = re.compile(r"step-(\d{8}|[1-9]\d{8,18})")
_LISTINGS = 20
_MOST_LINKS = 40
_ABANDONED_SECONDS = 24 * 3600
_UNKNOWN = datetime.max.replace(tzinfo=timezone.utc)


def step_name(number: int) -> str:
    return f"step-{number:08d}"


def checked_step(step: Any) -> int:
    try:
        number = operator.index(step)
    except TypeError:
        number = -1
    if isinstance(step, bool) or not 0 <= number < 2**63:
        raise UsageError(
            f"step must be a whole number from 0, not {shown(step)}. In save(), the step comes "
            "before the state."
        )
    return number


class Step(NamedTuple):
    created: datetime
    number: int
    metrics: dict[str, float]
    nbytes: int | None = None
    """None if its manifest cannot be read. `created` is then a guess, on the late side."""
    is_link: bool = False
    may_have_per_rank: bool = True
    hidden_because: str = ""
    """If its metrics are encrypted, the message of the error."""
    is_encrypted: bool = False

    def __hash__(self) -> int:
        return hash((self.created, self.number))

    @property
    def is_readable(self) -> bool:
        return self.nbytes is not None


def latest_of(steps: list[Step]) -> Step | None:
    """Return the last readable one of steps that are in the order of their commits."""
    return next((step for step in reversed(steps) if step.is_readable), None)


def with_known_metrics(steps: list[Step]) -> list[Step]:
    """Return the steps. Raise if any has encrypted metrics, which would look like no metrics."""
    for step in steps:
        if step.hidden_because:
            raise DecryptionError(f"The metrics of a step cannot be read. {step.hidden_because}")
    return steps


class _Listing(NamedTuple):
    steps: dict[str, Step]
    uncommitted: list[int]
    """The numbers that have a name in the folder, but no archive."""


class StepFolder:
    def __init__(self, root: Location, keys: envelope.Keys | None = None) -> None:
        self.root, self._keys = root, keys
        self._known: dict[str, Step] = {}
        self._uncommitted: list[int] = []

    def location(self, number: int) -> Location:
        return Location(self.root.storage, self.root.child(step_name(number)))

    def note(self, step: Step) -> Step:
        """Cache a step that this process has just saved, and return it as a listing would."""
        step = step._replace(is_link=self.root.storage.is_link(self.location(step.number).path))
        self._known = {**self._known, step_name(step.number): step}
        return step

    def forget(self, numbers: Iterable[int]) -> None:
        names = set(map(step_name, numbers))
        self._known = {name: step for name, step in self._known.items() if name not in names}

    def steps(self, *, cached: bool = False) -> list[Step]:
        """Return the committed steps in the order of their commits.

        With `cached`, which is for the writer, the folder is listed once, and only steps that are
        new to this object have their manifests read.
        """
        with storage_errors(self.root.url, "list the checkpoints"):
            listing = self._list(self._known) if cached else self._list_beside_writer()
        return sorted(listing.steps.values())

    def restorable(self) -> list[Step]:
        """Return the steps, with those that had committed once but have no manifest now."""
        with storage_errors(self.root.url, "list the checkpoints"):
            listing = self._list_beside_writer()
            lost = filter(None, map(self._lost, listing.uncommitted))
            return sorted([*listing.steps.values(), *lost])

    def has_changed(self, step: Step) -> bool:
        """Whether a step that `restorable` returned has been replaced or removed since."""
        with storage_errors(self.root.url, "list the checkpoints"):
            now = self._read(step.number) or self._lost(step.number)
        return now is None or (now.created, now.nbytes) != (step.created, step.nbytes)

    def no_such_step(self, number: int, known: list[int]) -> ArchiveNotFoundError:
        nearest = sorted(sorted(known, key=lambda other: abs(other - number))[:5])
        remedy = f"The nearest are {nearest}." if nearest else "Check the path."
        return ArchiveNotFoundError(f"{self.root.url}: there is no step {number}. {remedy}")

    def _list(self, before: dict[str, Step]) -> _Listing:
        def read(number: int) -> None:
            if step := self._read(number):
                known[step_name(number)] = step

        names = self.root.storage.entries(self.root.path)
        self._check_root(names)
        known = {name: before[name] for name in before.keys() & names.keys()}
        matches = map(_NAME.fullmatch, names.keys() - known.keys())
        new = sorted(int(match[1]) for match in matches if match)
        run_all((partial(read, number) for number in new), self.root.storage.threads)
        uncommitted = [number for number in new if step_name(number) not in known]
        self._known, self._uncommitted = known, uncommitted
        return _Listing(known, uncommitted)

    def _list_beside_writer(self) -> _Listing:
        """List again until the latest step cannot have been missed.

        A listing is not atomic: it can look at a new step before its commit, and at the old one
        after its removal. It can be trusted if nothing changes meanwhile, or if its latest step
        was committed after we began.
        """
        first = last = self._list({})
        unchanged = 0
        for _ in range(_LISTINGS):
            before, last = last, self._list(last.steps)
            latest = latest_of(sorted(last.steps.values()))
            unchanged = unchanged + 1 if last == before else 0
            # Only the next listing of names shows that a step was uncommitted, and not removed.
            is_settled = unchanged >= (1 if latest and not last.uncommitted else 2)
            if is_settled or (latest and step_name(latest.number) not in first.steps):
                return last
        if not last.steps:
            raise ArchiveChangedError(
                f"{self.root.url}: the steps are removed faster than they can be listed. Keep "
                "more steps in the job that saves them, with keep=."
            )
        return last

    def _check_root(self, names: dict[str, int | None]) -> None:
        is_file = not names and self.root.storage.kind(self.root.path) == "file"
        if is_file or (manifest.NAME in names and write_ids_in(self.root)):
            raise PathInUseError(
                f"{self.root.url}: this is {'a file' if is_file else 'one archive'}, not a folder "
                "of checkpoints. Name the folder that holds the steps, or use archiver.load."
            )

    def _read(self, number: int) -> Step | None:
        location = self.location(number)
        is_link = location.storage.is_link(location.path)
        if is_link and self._is_alias(location):
            return None
        try:
            container = open_location(location)
            if isinstance(container, OtherFolder):
                return None
            if isinstance(container, OtherFile):
                container.file.close()
                raise CorruptArchiveError
            with closing(container):
                found = manifest.decode(container.manifest, location.url)
            step = _described(number, found, location, self._keys)
        except FileNotFoundError:
            return None
        except (ColdStorageError, CorruptArchiveError, UnsupportedVersionError):
            step = _unreadable(number, location)
        return step._replace(is_link=is_link)

    def _is_alias(self, location: Location) -> bool:
        """Whether this is a link to another step's name in this folder, and so not a step."""
        path = location.path
        for _ in range(_MOST_LINKS):
            if not location.storage.is_link(path):
                break
            target = os.path.join(os.path.dirname(path), os.readlink(path))
            folder, name = os.path.split(target.rstrip("/" + os.sep).removesuffix("/."))
            path = os.path.join(os.path.realpath(folder), name)
            if _NAME.fullmatch(name) and os.path.dirname(path) == os.path.normpath(self.root.path):
                return True
        return False

    def _lost(self, number: int) -> Step | None:
        """Return a step that has no manifest, if it had one and nobody meant to remove it."""
        location = self.location(number)
        storage, path = location
        if storage.is_link(path) and not storage.kind(path) and not self._is_alias(location):
            return _unreadable(number, location)  # Its target may be on a disk that is not mounted.
        has_version = partial(location.storage.kind, location.child(manifest.VERSION_NAME))
        # A removal deletes the version file before its own mark, so look for that file again.
        if has_version() and not is_being_removed(location) and not self._is_alias(location):
            step = _unreadable(number, location)
            return step if has_version() else None
        return None

    def make_room(self, number: int) -> None:
        """Get ready to save a step. A save through an alias would overwrite another step."""
        self.forget([number])
        location = self.location(number)
        with storage_errors(location.url, "write the archive"):
            if self._is_alias(location):
                location.storage.delete(location.path)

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


def describe_steps(
    path: Any, storage_options: StorageOptions = None, keys: envelope.Keys | None = None
) -> list[dict[str, Any]]:
    """Return a folder's steps in numeric order, as JSON values."""
    steps = StepFolder(locate(path, storage_options), keys).steps()
    latest = latest_of(steps)
    reports = []
    for step in sorted(steps, key=lambda step: step.number):
        reports.append({"step": step.number, "metrics": step.metrics, "latest": step is latest})
        if step.is_readable:
            reports[-1].update(created=step.created.isoformat(), nbytes=step.nbytes)
        if step.hidden_because:
            reports[-1]["locked"] = True
    return reports


def _described(
    number: int, found: manifest.Manifest, location: Location, keys: envelope.Keys | None
) -> Step:
    hidden_because, is_encrypted = "", found.is_locked
    if found.is_locked and found.content.metrics is None:
        try:
            found = envelope.opened(found, keys, location.url)
        except DecryptionError as error:
            hidden_because = str(error)
    with malformed(location.url, manifest.NAME):
        created = datetime.fromisoformat(found.content.created.removesuffix("Z"))
    metrics = found.content.metrics or {}
    step = Step(created.replace(tzinfo=timezone.utc), number, metrics, sum(found.parts.values()))
    may_have = found.is_locked or NAME_IN_STREAM in found.content.names
    return step._replace(
        may_have_per_rank=may_have, hidden_because=hidden_because, is_encrypted=is_encrypted
    )


def is_described_by(step: Step, found: manifest.Manifest, location: Location) -> bool:
    """Whether a manifest is that of the very save which a listing found."""
    now = _described(step.number, found, location, None)
    return (now.created, now.nbytes) == (step.created, step.nbytes)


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
