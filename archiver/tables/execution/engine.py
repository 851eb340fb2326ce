"""Turn operators into tasks, and their results into snapshots.

Invariant: an operator that fails leaves no file behind, and changes no table.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from itertools import count, islice
from typing import Any

from archiver.errors import ArgumentTypeError, TableError, shown
from archiver.runtime.gc_pause import gc_paused
from archiver.tables.encoding.blocks import BlockWriter, Run, size_of
from archiver.tables.encoding.values import BATCH_ROWS, Batcher
from archiver.tables.execution import shuffle, tasks
from archiver.tables.execution.attempts import TaskSpec, pack
from archiver.tables.execution.shuffle import Spiller, Spills
from archiver.tables.execution.workers import LocalWorkers, Workers, run_here
from archiver.tables.filesystem import roots
from archiver.tables.filesystem.scratch import Forget, Scratch, Snapshot

Function = Callable[..., Any]
_SMALL_BYTES = 256 << 10
"""Below this size, work that calls no user function runs in the caller, not in a worker."""


class Engine:
    def __init__(self, root: str, workers: Workers) -> None:
        self.root, self.workers = root, workers
        self.is_cluster = not isinstance(workers, LocalWorkers)
        self.on_disk = not self.is_cluster and roots.is_local_disk(root)
        """Whether only this machine uses the root, so that LMDB and file locks are safe there."""
        self.scratch = Scratch(root, self.on_disk)
        self.stopped = False
        self.process = os.getpid()
        self._jobs: list[int] = []
        self._changed = threading.Condition()

    def check_open(self) -> None:
        if self.stopped and threading.get_ident() not in self._jobs:
            raise TableError(
                "the table's session has stopped. To keep a table, call save_as before the session "
                "stops, and then load the table in a new session."
            )

    @contextmanager
    def job(self) -> Iterator[str]:
        """Yield the path prefix for a job's files. `stop` waits for the job to end."""
        if os.getpid() != self.process:
            raise TableError(
                "a Session cannot be used in a forked process. Start a new Session in that process."
            )
        with self._changed:
            self.check_open()
            self._jobs.append(threading.get_ident())
        try:
            with self.scratch.job() as target:
                yield target
        finally:
            with self._changed:
                self._jobs.remove(threading.get_ident())
                self._changed.notify_all()

    def stop(self, forget: Forget, *, waiting: bool) -> None:
        if os.getpid() != self.process:
            return
        with self._changed:
            was_stopped, self.stopped = self.stopped, True
            if waiting:
                self._changed.wait_for(lambda: set(self._jobs) <= {threading.get_ident()})
        try:
            self.workers.stop(waiting=waiting)
        finally:
            if not was_stopped:
                self.scratch.close(forget)

    def run(
        self,
        function: Function,
        target: str,
        inputs: Mapping[int, tuple[Any, ...]],
        *shared: Any,
        here: bool = False,
    ) -> dict[int, Any]:
        """Run a task for each partition that has inputs."""
        packed = pack(shared)
        specs = [TaskSpec(function, n, target, each, packed) for n, each in inputs.items()]
        results = run_here(specs) if here or not specs else self.workers.run(specs)
        return dict(zip(inputs, results))

    def is_small(self, runs: Iterable[Run]) -> bool:
        return not self.is_cluster and size_of(runs) < _SMALL_BYTES

    def each(self, function: Function, sources: Sequence[Snapshot], *shared: Any) -> Snapshot:
        """Compute each partition of the result from the same partition of each source."""
        with self.job() as target:
            count = len(sources[0].runs)
            sources = [self.repartition(source, count) for source in sources]
            by_partition = enumerate(zip(*(source.runs for source in sources)))
            inputs = {number: runs for number, runs in by_partition if any(runs)}
            made = self.run(function, target, inputs, *shared)
            return self.scratch.snapshot([made.get(number, []) for number in range(count)])

    def fold(self, source: Snapshot, func: Function) -> list[Any]:
        with self.job() as target:
            inputs = {number: (run,) for number, run in enumerate(source.runs) if run}
            return [each[0] for each in self.run(tasks.fold, target, inputs, func).values()]

    def shuffle(
        self,
        source: Snapshot,
        spill: tuple[Any, ...],
        merge: tuple[Any, ...] = (tasks.merge_last,),
        partitions: int | None = None,
    ) -> Snapshot:
        """Move rows between partitions: run the `spill` tasks, then the `merge` tasks.

        Each of the two is a task function, followed by its shared arguments.
        """
        partitions = partitions or len(source.runs)
        here = spill[0] is tasks.repartition and self.is_small(source.runs)
        with self.job() as target:
            inputs = {number: (run, partitions) for number, run in enumerate(source.runs)}
            spills = self.run(spill[0], target, inputs, *spill[1:], here=here)
            return self._merge(target, spills.values(), partitions, *merge)

    def repartition(self, source: Snapshot, partitions: int) -> Snapshot:
        if len(source.runs) == partitions:
            return source
        return self.shuffle(source, (tasks.repartition,), partitions=partitions)

    def _merge(
        self, target: str, spills: Iterable[Spills], partitions: int, merge: Function, *shared: Any
    ) -> Snapshot:
        incoming: list[list[Run]] = [[] for _ in range(partitions)]
        for spilled in spills:
            for number, runs in spilled.items():
                incoming[number] += runs
        has_origins = merge is tasks.merge_by_origin
        ready = [None if runs and has_origins else shuffle.joined(runs) for runs in incoming]
        inputs = {number: (incoming[number],) for number, run in enumerate(ready) if run is None}
        here = not shared and self.is_small(run for (runs,) in inputs.values() for run in runs)
        merged = self.run(merge, target, inputs, *shared, here=here)
        return self.scratch.snapshot([merged.get(n) or run or [] for n, run in enumerate(ready)])

    def stage(self, data: Any, partitions: int, *, has_keys: bool) -> Snapshot:
        """Write the caller's rows to a snapshot. If a key is repeated, its last value wins."""
        in_memory = type(data) in (list, tuple, dict)  # Iterating over these runs no user code.
        try:
            rows = iter(data.items() if has_keys and isinstance(data, Mapping) else data)
        except TypeError:
            raise ArgumentTypeError(f"the rows must be an iterable, not {shown(data)}.") from None
        batches = iter(lambda: list(islice(rows, BATCH_ROWS)), []) if in_memory else None
        numbers = count()
        with self.job() as target:
            with BlockWriter(target) as writer, gc_paused() if in_memory else nullcontext():
                spiller = Spiller(writer, partitions)
                for batch in batches or Batcher().batches(rows):
                    if has_keys:
                        spiller.add(*shuffle.unzip(batch), in_memory=in_memory)
                    else:
                        spiller.add(list(islice(numbers, len(batch))), batch, in_memory=in_memory)
                spills = spiller.finish()
            return self._merge(target, [spills], partitions, tasks.merge_last)

    def put_rows(self, target: str, old: Snapshot, new: Snapshot) -> list[Run]:
        """Return the old runs with the new rows in them."""
        inputs = {number: runs for number, runs in enumerate(zip(old.runs, new.runs)) if runs[1]}
        made = self.run(tasks.put_rows, target, inputs, here=self.is_small(new.runs))
        return [made.get(number, run) for number, run in enumerate(old.runs)]
