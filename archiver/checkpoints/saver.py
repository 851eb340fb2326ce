"""Save the steps of a `Checkpoints`, and delete those that its policies do not keep.

Invariant: a step is deleted only after a later one has been committed.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from datetime import datetime, timedelta, timezone
from functools import partial
from typing import TYPE_CHECKING, Any

from archiver.checkpoints import retention
from archiver.checkpoints.per_rank import check_places, noting_pickled
from archiver.checkpoints.retention import Best
from archiver.checkpoints.run import Run
from archiver.checkpoints.steps import Step, checked_step, latest_of, with_known_metrics
from archiver.checkpoints.turns import Turn, finished
from archiver.container.format.records import Metadata
from archiver.container.read import detached
from archiver.container.write.reuse import warn_of_plain_text
from archiver.container.write.writer import forked_error
from archiver.errors import ArchiveError, ConflictError
from archiver.pickling.save.host_copy import HostCopy
from archiver.pickling.save.metadata import checked_metadata
from archiver.pickling.save.planner import plan
from archiver.pickling.save.snapshot import Snapshot
from archiver.runtime import reentry
from archiver.runtime.exiting import is_exiting
from archiver.runtime.gc_pause import transferring

if TYPE_CHECKING:
    from archiver.checkpoints.distributed.saving import SharedSave

_TICK = timedelta(microseconds=1)


class StepSaver:
    def __init__(self, run: Run, *, incremental: bool) -> None:
        self._run, self._incremental = run, incremental
        self._folder, self._turns, self._ranks = run.folder, run.turns, run.ranks
        self._host_copy = HostCopy()

    def save(
        self, step: Any, state: Any, metrics: Any, metadata: Any, *, background: bool
    ) -> Future[None]:
        describe = partial(self._describe, datetime.now(timezone.utc), step, metrics, metadata)
        if self._run.is_collective:
            return self._turns.take(partial(self._save_together, describe, state, background))
        return self._turns.take(partial(self._save, *describe(), state, background))

    def release(self) -> None:
        """Free the memory that background saves use."""
        self._host_copy.release()

    def _describe(
        self, time: datetime, step: Any, metrics: Any, metadata: Any
    ) -> tuple[Step, Metadata]:
        called = Step(time, checked_step(step), retention.checked_metrics(metrics))
        return called, {**self._run.options.metadata, **checked_metadata(metadata)}

    def _save(
        self, step: Step, metadata: Metadata, state: Any, background: bool, turn: Turn
    ) -> Future[None]:
        is_reentered = reentry.depth.get()
        if not is_reentered:
            self._turns.raise_failure()
        url = self._folder.location(step.number).url
        with noting_pickled() as marked, plan(state, url, metadata) as snapshot:
            check_places(marked, state, url)
            if turn.process != os.getpid():
                raise forked_error(url)
            if not background or is_reentered or is_exiting():
                with transferring([each.size for each in snapshot.stores]):
                    self._write(step, snapshot, turn)
                return finished()
            snapshot = snapshot.detach(self._host_copy)
        return turn.start(partial(self._write, step, snapshot, turn), self._turns)

    def _save_together(
        self,
        describe: Callable[[], tuple[Step, Metadata]],
        state: Any,
        background: bool,
        turn: Turn,
    ) -> Future[None]:
        """A thread sends all messages, so that a signal cannot stop a rank between two of them."""
        from archiver.checkpoints.distributed.saving import SharedSave

        shared = SharedSave(self._ranks, self._folder, turn)
        is_inline = reentry.depth.get() or is_exiting()
        turn.overtakes = []  # The steps are in the order in which the ranks agree on them.
        with shared.deferring_errors():
            if not reentry.depth.get():
                self._turns.raise_failure()
            shared.take(state, *describe())

        def work(release: Callable[[], object]) -> None:
            with self._ranks.call("save"), shared.planned():
                if background and not is_inline:
                    shared.detach(self._host_copy)
                    release()
                if shared.snapshot:
                    self._write(shared.step, shared.snapshot, turn, shared)
                else:
                    shared.write_shards()

        if is_inline:
            work(lambda: None)
        elif background:
            return turn.delegate(work, self._turns)
        else:
            turn.delegate(work, self._turns)
        return finished()

    def _write(
        self, step: Step, snapshot: Snapshot, turn: Turn, shared: SharedSave | None = None
    ) -> None:
        steps = self._folder.steps(cached=True)
        latest = latest_of([each for each in steps if each.number not in turn.overtaken_by])
        if latest:  # The times order the steps, so they must rise even if the clock is behind.
            earliest = latest.created + _TICK * (1 + len(turn.overtakes))
            step = step._replace(created=max(step.created, earliest))
        base = latest.number if latest and self._incremental else None
        if latest and latest.is_encrypted and not self._run.options.audience:
            base = None
            warn_of_plain_text(self._folder.location(step.number).url, f"step {latest.number}")
        try:
            step = self._commit(step, snapshot, base, turn, shared)
        except ArchiveError:
            if step.number not in turn.overtaken_by:
                raise
        for earlier in turn.overtakes:
            earlier.overtaken_by.add(step.number)
        try:
            others = (each for each in steps if each.number != step.number)
            self._prune(turn, self._folder.steps() if turn.overtaken_by else [*others, step])
        except ArchiveError as error:
            message = f"step {step.number} was saved, but older steps could not be deleted: {error}"
            warnings.warn(message, stacklevel=7)

    def _commit(
        self,
        step: Step,
        snapshot: Snapshot,
        base: int | None,
        turn: Turn,
        shared: SharedSave | None,
    ) -> Step:
        def yield_to_later_call() -> None:
            if step.number in turn.overtaken_by:
                raise ConflictError(f"{container.url}: a later call of save() has saved this step.")

        options = self._run.options
        if reentry.depth.get():  # The stopped save may be inside the callback or the bar.
            options = replace(options, progress=False)
        self._folder.make_room(step.number)
        container = options.container(self._run.path(step.number))
        container.before_commit = shared.check_caller if shared else yield_to_later_call
        with options.writer(container, None if base is None else self._run.path(base)) as writer:
            if shared:
                shared.write_shards(writer, base)
            snapshot.write(writer, step.created, metrics=step.metrics)
        return self._folder.note(step._replace(nbytes=writer.nbytes))

    def prune(self) -> None:
        def work(turn: Turn) -> None:
            with self._ranks.call("prune"):
                if self._ranks.gather():
                    self._prune(turn, self._folder.steps())

        self._turns.take(work)

    def _prune(self, turn: Turn, steps: list[Step]) -> None:
        """Apply the policies. The last readable one of `steps` is never removed."""
        if reentry.depth.get():  # The stopped save may be using the steps that we would remove.
            return
        self._folder.sweep()
        policies = self._run.policies
        best = [policy for policy in policies if isinstance(policy, Best)]
        known = with_known_metrics if best else list
        if to_delete := retention.expired(policies, known(steps)):
            # Another process may have saved them again, or removed the steps that we rely on.
            self._folder.forget(to_delete | retention.kept(best, steps))
            retention.warn_of_unknown_metrics(best, steps)
            overtaken_by = turn.overtaken_by.copy()
            to_delete &= retention.expired(policies, known(self._folder.steps(cached=True)))
            for number in sorted(to_delete):
                is_being_read = detached.open_readers(self._folder.location(number).url)
                if not is_being_read and turn.overtaken_by == overtaken_by:
                    self._folder.remove(number)
