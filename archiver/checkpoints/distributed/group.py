"""Messages between rank 0 and the other ranks, over a gloo connection that only we use.

Invariant: every message to rank 0 gets one answer. A rank that fails sends its failure in place of
its next message, and rank 0 passes it on as the answer. So all ranks leave a call at the same
point, and the next call can work. If a rank dies or times out, the connection is closed for good.
"""

from __future__ import annotations

import os
import pickle
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from archiver import errors
from archiver.checkpoints.ranks import Ranks
from archiver.errors import ArchiveError, RankError, UsageError, printable
from archiver.runtime.forks import never_free_in_child

_groups: weakref.WeakSet[Group] = weakref.WeakSet()
never_free_in_child(lambda: list(_groups))


class _Failure(NamedTuple):
    error: ArchiveError
    """What the other ranks raise."""
    is_final: bool = False
    """Whether a rank has been lost."""


class Group(Ranks):
    def __init__(self, group: Any, url: str) -> None:
        """Connect to the other ranks. Only the store of the caller's group is used."""
        if not isinstance(group, dist.ProcessGroup):
            raise UsageError(
                f"{url}: process_group={group!r} is not a group that this process is in. Pass "
                "one such as torch.distributed.group.WORLD."
            )
        self.rank, self.size, self._url = group.rank(), group.size(), url
        self._name: str | None = None
        self._failure: _Failure | None = None
        self._is_gathered = False
        """Whether the next step is the answer of rank 0."""
        self._process = os.getpid()
        # Not `new_group`: it needs the ranks outside of `group` too, or else changes the names of
        # later groups. And `destroy_process_group` would end it under a background save.
        store = dist.distributed_c10d._get_process_group_store(group)
        timeout = group._get_backend(group._device_types[0]).options._timeout
        try:
            own = dist.PrefixStore(f"archiver/{store.add(f'archiver/rank{self.rank}', 1)}", store)
            self._gloo: Any = dist.ProcessGroupGloo(own, self.rank, self.size, timeout)
        except RuntimeError as error:
            raise RankError(
                f"{url}: the ranks could not connect: {printable(error)}. Make the Checkpoints on "
                "every rank of the group."
            ) from error
        _groups.add(self)

    @contextmanager
    def call(self, name: str) -> Iterator[None]:
        if os.getpid() != self._process:
            raise UsageError(
                f"{self._url}: a forked child is not a rank. Call {name} on the ranks."
            )
        if self._name:
            raise UsageError(
                f"{self._url}: {name} was called from inside {self._name}, which the other ranks "
                "are waiting for. In a signal handler, set a flag, and save from the loop."
            )
        if self._gloo is None:
            raise RankError(
                f"{self._url}: a rank died or timed out in an earlier call. Restart the job."
            )
        try:
            self._name, self._failure = name, None
            try:
                yield
            except Exception as error:
                if not self._failure:
                    with suppress(ArchiveError):  # This rank raises its own error.
                        self._end(self._failure_of(error))
                    raise
                if not self._is_gathered:
                    raise
            self._end(self._failure)
        except BaseException as error:
            if not isinstance(error, Exception) or (self._failure and self._failure.is_final):
                self._gloo = None  # That closes the sockets, so nobody waits for this rank.
            raise
        finally:
            self._name = None

    def _end(self, failure: _Failure | None) -> None:
        if self._is_gathered:
            self._failure = failure
        else:
            with suppress(ArchiveError):
                self.gather(failure)
        self.broadcast(self._failure)

    def gather(self, value: Any = None) -> list[Any]:
        if self.rank:
            self._send(0, (self._name, value))
            self._is_gathered = True
            return []
        self._is_gathered, values = True, [value]
        for rank in range(1, self.size):
            name, value = self._receive(rank)
            if name not in (self._name, None):
                message = f"rank 0 called {self._name}, but rank {rank} called {name}"
                value = _Failure(
                    UsageError(f"{self._url}: {message}. Make the same calls on every rank.")
                )
            values.append(value)
        # Rank 0 answers when it has cleaned up, and by now no other rank is writing.
        self._check(*values, self._failure)
        return values

    def scatter(self, values: Sequence[Any]) -> Any:
        if self.rank:
            _, value = self._receive(0)
        else:
            for rank in range(1, self.size):
                self._send(rank, (self._name, values[rank]))
            value = values[0]
        self._is_gathered = False
        self._check(value)
        return value

    def _check(self, *values: Any) -> None:
        if failures := [each for each in values if isinstance(each, _Failure)]:
            self._failure = max(failures, key=lambda each: each.is_final)
            raise self._failure.error

    def _failure_of(self, error: Exception) -> _Failure:
        """Keep the class of one of our errors, so that all ranks take the same `except` branch."""
        if ours := [cls for cls in type(error).__mro__ if cls.__module__ == errors.__name__]:
            copy = ours[0](f"{error} (This comes from rank {self.rank}.)")
            copy.__dict__.update(vars(error) if ours[0] is errors.UntrustedError else {})
            return _Failure(copy)
        cause = printable(repr(error), 400)
        return _Failure(
            RankError(f"{self._url}: rank {self.rank} failed with {cause}. See that rank's log.")
        )

    def _send(self, rank: int, message: Any) -> None:
        """If the rank is lost, the next `_receive` says so."""
        data = torch.frombuffer(bytearray(pickle.dumps(message)), dtype=torch.uint8)
        with suppress(RuntimeError):
            for tensor in (torch.tensor([len(data)], device="cpu"), data):
                self._gloo.send([tensor], rank, 0).wait()

    def _receive(self, rank: int) -> tuple[str | None, Any]:
        size = torch.zeros(1, dtype=torch.int64, device="cpu")
        try:
            self._gloo.recv([size], rank, 0).wait()
            data = bytearray(int(size))
            self._gloo.recv([torch.frombuffer(data, dtype=torch.uint8)], rank, 0).wait()
        except RuntimeError as error:
            message = (
                f"{self._url}: rank {rank} has died, or did not answer within the group's timeout, "
                f"during {self._name}. No saved step is damaged. Restart the job, and check that "
                f"all ranks make the same calls. The cause: {printable(error, 300)}"
            )
            return None, _Failure(RankError(message), is_final=True)
        return pickle.loads(data)  # These bytes come from this job's own ranks.
