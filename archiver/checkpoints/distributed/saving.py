"""What each rank does in a save of a `Checkpoints` that has a process group."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from archiver.checkpoints.distributed.shares import Share, Whole
from archiver.checkpoints.ranks import Ranks
from archiver.checkpoints.steps import Step, StepFolder
from archiver.checkpoints.turns import Turn
from archiver.codecs.torch import boxes
from archiver.container.format.records import Metadata
from archiver.container.write.writer import ArchiveWriter
from archiver.errors import RankError
from archiver.pickling.save.host_copy import HostCopy
from archiver.pickling.save.planner import plan
from archiver.pickling.save.snapshot import Snapshot
from archiver.runtime.gc_pause import gc_resumed


class SharedSave:
    """The stages of one save. Each has the same messages on every rank."""

    def __init__(self, ranks: Ranks, folder: StepFolder, turn: Turn) -> None:
        self._ranks, self._folder, self._turn = ranks, folder, turn
        self._errors: list[Exception] = []
        self._stack, self._is_detached = ExitStack(), False
        self.snapshot: Snapshot | None = None
        """Only rank 0 has one."""

    @contextmanager
    def deferring_errors(self) -> Iterator[None]:
        """Keep an error for `planned` to raise, where the other ranks hear of it."""
        try:
            yield
        except Exception as error:
            self._errors.append(error)

    def take(self, state: Any, step: Step, metadata: Metadata) -> None:
        """Look at the state. This runs on the caller's thread, and sends no message."""
        self.step, self._metadata = step, metadata
        self._location = self._folder.location(step.number)
        self._share = Share(state, step.number, self._ranks.rank, self._location.url)

    @contextmanager
    def planned(self) -> Iterator[None]:
        """Compare the ranks' states, and decide which rank writes which shard."""
        if self._errors:
            raise self._errors.pop()
        share, url, self._duties = self._share, self._location.url, []
        del self._share
        with self._stack:
            if reports := self._ranks.gather(share.report()):
                whole = Whole(share.state, reports, url)
                self.snapshot = self._stack.enter_context(plan(whole.state, url, self._metadata))
                self._duties = whole.duties
                del whole
            numbers = self._ranks.scatter([[each[-1] for each in mine] for mine in self._duties])
            self._plans = [boxes.plan_shard(share.shards[number]) for number in numbers]
            del share  # After `detach`, nothing may keep the caller's tensors alive.
            with gc_resumed():
                yield

    def detach(self, memory: HostCopy) -> None:
        """Copy aside what this rank will write."""
        if self.snapshot:  # The memory holds one capture at a time.
            count = len(self._plans)
            both = replace(self.snapshot, stores=[*self._plans, *self.snapshot.stores])
            both = both.detach(memory)
            self._plans = both.stores[:count]  # type: ignore[assignment]
            self.snapshot = replace(both, stores=both.stores[count:])
        else:
            self._plans = memory.capture([*self._plans])  # type: ignore[assignment]
        self._stack.close()
        self.check_caller()
        self._is_detached = True

    def check_caller(self) -> None:
        """Raise if the state may have changed while we read it."""
        if self._turn.is_abandoned and not self._is_detached:
            raise RankError(
                f"{self._location.url}: the save was interrupted, so nothing was saved. Save again."
            )

    def write_shards(self, writer: ArchiveWriter | None = None, base: int | None = None) -> None:
        """Write this rank's shards. Rank 0 passes its writer, and the step whose parts to reuse."""
        self._ranks.gather()
        # Each rank has its own path and credentials for the folder.
        remote, base = self._ranks.broadcast((writer and writer.remote().at(None), base))
        earlier = None if base is None else self._folder.location(base)
        try:
            written = remote.at(self._location).write(self._plans, earlier)
            self.check_caller()
        except Exception:
            if writer:  # Its abort removes the parts, so the other ranks must have ended.
                self._ranks.gather()
            raise
        for duties, results in zip(self._duties, self._ranks.gather(written)):
            for (tensor, box, _), parts in zip(duties, results):
                tensor.add(box, parts)
