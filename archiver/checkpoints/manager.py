"""`Checkpoints`: save numbered steps, keep some, and restore the newest whole one."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from datetime import datetime, timedelta, timezone
from functools import partial
from types import TracebackType
from typing import Any

from archiver import api
from archiver.checkpoints import retention
from archiver.checkpoints.background import Background
from archiver.checkpoints.retention import Best, Mode, Policy
from archiver.checkpoints.steps import Step, StepFolder, latest_of, step_name
from archiver.container.files.opening import Format
from archiver.container.read import detached
from archiver.container.read.reader import Read
from archiver.container.signing.keys import SignWith, private_key, public_keys
from archiver.errors import (
    AlteredError,
    ArchiveChangedError,
    ArchiveError,
    ArchiveNotFoundError,
    CorruptArchiveError,
    RefusedError,
    UsageError,
)
from archiver.names import public
from archiver.pickling.load.trust import listed
from archiver.pickling.save.host_copy import HostCopy
from archiver.pickling.save.metadata import checked_metadata
from archiver.pickling.save.options import DumpOptions
from archiver.pickling.save.planner import plan
from archiver.pickling.save.snapshot import Snapshot
from archiver.runtime.progress import Progress
from archiver.runtime.threads import run_all
from archiver.storage import PathOrFile, StorageOptions, locate

_TICK = timedelta(microseconds=1)


@public("archiver.checkpoints")
class Checkpoints:
    """A folder of steps, each an ordinary archive, on any back end.

    Args:
        path: The folder, as a path or a URL. It is made by the first save.
        keep: Policies, whose union is kept. Without any, every step is.
        incremental: Whether a save links, or copies on the server, the parts that have not
            changed since the latest step.

    The other options are those of `archiver.dump`, and apply to every save.
    """

    def __init__(
        self,
        path: PathOrFile,
        keep: Policy | Iterable[Policy] | None = None,
        *,
        incremental: bool = True,
        format: Format | None = None,
        metadata: Mapping[str, Any] | None = None,
        compression: str | None = None,
        sign_with: SignWith = None,
        durable: bool = True,
        progress: Progress = False,
        storage_options: StorageOptions = None,
    ) -> None:
        root = locate(path, storage_options, durable=durable)
        self._root = str(path).rstrip("/") if root.storage.remote else root.path.rstrip("/")
        self._folder = StepFolder(root)
        self._policies = retention.checked_policies(keep)
        self._incremental = incremental
        self._options = DumpOptions(
            format=format,
            metadata=checked_metadata(metadata),
            compression=compression,
            key=private_key(sign_with),
            durable=durable,
            progress=progress,
            storage_options=storage_options,
        )
        self._background, self._host_copy = Background(), HostCopy()

    def path(self, step: int) -> str:
        """Return where a step's archive is, or would be."""
        return f"{self._root}/{step_name(_checked_step(step))}"

    def steps(self) -> list[int]:
        """Return the committed steps in numeric order. Raise if they cannot be listed."""
        return sorted(step.number for step in self._listing())

    def best(self, metric: str, mode: Mode = "min") -> int | None:
        """Return the step with the lowest `metric`, or the highest. None if no step has it."""
        return min(retention.kept([Best(1, metric, mode)], self._listing()), default=None)

    def _listing(self) -> list[Step]:
        self._background.settle()
        return self._folder.steps()

    def save(
        self,
        step: int,
        state: Any,
        *,
        metrics: Mapping[str, Any] | None = None,
        background: bool = False,
    ) -> Future[None]:
        """Save a step, replacing one of that number, and then apply the policies.

        With `background`, this returns once the state has been copied aside. It first waits for
        the save before it; if that one failed, this raises its error and saves nothing.
        """
        number, scores = _checked_step(step), retention.checked_metrics(metrics)
        self._background.wait()
        with plan(state, self._folder.location(number).url, self._options.metadata) as snapshot:
            if not background:
                self._write(number, scores, snapshot)
                done: Future[None] = Future()
                done.set_result(None)
                return done
            snapshot = snapshot.detach(self._host_copy)
        return self._background.start(partial(self._write, number, scores, snapshot))

    def _write(self, number: int, metrics: dict[str, float], snapshot: Snapshot) -> None:
        steps = self._folder.steps(cached=True)
        latest = latest_of(steps)
        # The times order the steps, so they must rise even if this machine's clock is behind.
        created = datetime.now(timezone.utc)
        created = max(created, latest.created + _TICK) if latest else created
        base = self.path(latest.number) if latest and self._incremental else None

        self._folder.forget([number])
        with self._options.writer(self.path(number), base) as writer:
            snapshot.write(writer, created, metrics=metrics)
        saved = Step(created, number, metrics, writer.nbytes)
        self._folder.note(saved)
        try:
            self._prune([*(step for step in steps if step.number != number), saved], number)
        except ArchiveError as error:
            warnings.warn(f"step {number} was saved, but older ones remain: {error}", stacklevel=3)

    def prune(self) -> None:
        """Apply the policies now. `save` does so itself; this is for steps that others wrote."""
        self._prune(self._listing())

    def _prune(self, steps: list[Step], just_saved: int | None = None) -> None:
        self._folder.sweep()
        if to_delete := self._to_delete(steps, just_saved):
            # Another process may have saved them again, or removed the steps that we rely on.
            best = [policy for policy in self._policies if isinstance(policy, Best)]
            self._folder.forget(to_delete | retention.kept(best, steps))
            retention.warn_of_unknown_metrics(best, steps)
            for number in sorted(
                to_delete & self._to_delete(self._folder.steps(cached=True), just_saved)
            ):
                is_being_read = detached.open_readers(self._folder.location(number).url)
                if not is_being_read:
                    self._folder.remove(number)

    def _to_delete(self, steps: list[Step], just_saved: int | None) -> set[int]:
        """A step whose manifest cannot be read is neither counted nor removed."""
        readable = [step for step in steps if step.is_readable] if self._policies else []
        older = {step.number for step in readable[:-1] if step.number != just_saved}
        return older - retention.kept(self._policies, readable)

    def restore(self, **options: Any) -> tuple[int, Any] | None:
        """Return the latest step and its state, or None if nothing was ever saved.

        A damaged step is passed over, with a warning. The options are those of `archiver.load`.
        """
        options["trusted"] = listed(options.get("trusted"))
        options["signed_by"] = public_keys(options.get("signed_by"))
        damaged: dict[int, ArchiveError] = {}
        steps = self._listing()
        lost = self._folder.lost()
        steps = sorted([*steps, *lost])
        while steps:
            step = steps.pop()
            number = step.number
            try:
                state = self._load_whole(number, options)
            except RefusedError:
                raise
            except CorruptArchiveError as error:
                damaged[number] = error
            except (ArchiveNotFoundError, ArchiveChangedError) as error:
                if step in lost:
                    damaged[number] = error
                    continue
                # A running job's retention may have taken it, for a newer one.
                steps = [each for each in self._listing() if each.number not in damaged]
                if step in steps:
                    raise
            else:
                for bad, cause in damaged.items():
                    message = f"step {bad} is damaged, so step {number} was loaded instead. {cause}"
                    warnings.warn(message, stacklevel=2)
                return number, state
        if damaged:
            newest = next(iter(damaged.values()))
            raise (AlteredError if options["signed_by"] else CorruptArchiveError)(
                f"{self._folder.root.url}: no checkpoint is whole (steps "
                f"{', '.join(map(str, damaged))}). The latest: {newest}"
            ) from newest
        return None

    def load(self, step: int | None = None, **options: Any) -> Any:
        """Return the state of a step, or that which `restore` finds."""
        if step is None:
            if found := self.restore(**options):
                return found[1]
            raise ArchiveNotFoundError(
                f"{self._folder.root.url}: no checkpoint has been saved here. Check the path, or "
                "use restore(), which then returns None."
            )
        self._background.settle()
        try:
            return self._load(step, options)
        except ArchiveNotFoundError:
            if step in (known := self.steps()):
                raise
            nearest = sorted(sorted(known, key=lambda other: abs(other - step))[:5])
            remedy = f"The nearest are {nearest}." if nearest else "Check the path."
            raise ArchiveNotFoundError(
                f"{self._folder.root.url}: there is no step {step}. {remedy}"
            ) from None

    def _load(self, step: int, options: dict[str, Any]) -> Any:
        return api.load(
            self.path(step), **{"storage_options": self._options.storage_options, **options}
        )

    def _load_whole(self, step: int, options: dict[str, Any]) -> Any:
        """Verify what dask arrays will read later, while an older step can still take its place."""
        location = self._folder.location(step)
        earlier = detached.open_readers(location.url)
        state = self._load(step, options)
        lazy = detached.open_readers(location.url) if options.get("verify", True) else {}
        new = lazy.keys() - earlier.keys()
        checks = (partial(reader.read, map(Read, lazy[reader])) for reader in new)
        run_all(checks, location.storage.threads)
        return state

    def wait(self) -> None:
        """Wait for the save in flight, and raise its error if it failed."""
        self._background.wait()

    def close(self) -> None:
        """Wait, and free the memory that background saves use."""
        try:
            self.wait()
        finally:
            self._host_copy.release()

    def __enter__(self) -> Checkpoints:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Checkpoints({self._folder.root.url!r}, keep={self._policies})"


def _checked_step(step: Any) -> int:
    try:
        number = operator.index(step)
    except TypeError:
        number = -1
    if isinstance(step, bool) or not 0 <= number < 2**63:
        raise UsageError(
            f"a step is a whole number from 0, not {step!r}. Pass it before the state."
        )
    return number
