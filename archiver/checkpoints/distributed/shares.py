"""Divide a state among the ranks, and make one state of what they report.

Rank 0 saves the state as one process would, with a placeholder for each tensor whose shards the
ranks write themselves. Whatever several ranks hold is compared by digest, and written once.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from archiver import api
from archiver.checkpoints.distributed.digests import digest, is_dense, tensor_digest
from archiver.checkpoints.nesting import is_stateful, members, replaced
from archiver.checkpoints.per_rank import AllRanks, PerRank
from archiver.codecs.torch import ranks
from archiver.codecs.torch.boxes import Box
from archiver.codecs.torch.memory import CPU, synchronize
from archiver.codecs.torch.shards import ShardedTensor
from archiver.container.format.records import OWN_PART_BYTES
from archiver.errors import UnpicklableError, UsageError, printable
from archiver.runtime.threads import run_all
from archiver.storage.base import Storage

_MOST_PLACES_SHOWN = 5


class Held(NamedTuple):
    """A shard that a rank holds."""

    box: Box
    number: int
    """Its place in `Share.shards`. Tied tensors have the same number."""


class Split(NamedTuple):
    """A tensor of which the ranks write shards."""

    shape: list[int]
    dtype: torch.dtype
    held: list[Held]


@dataclass
class Report:
    """What a rank tells rank 0 about its state. The keys are places, such as `['model'][0]`."""

    step: int
    digests: dict[str, Any] = field(default_factory=dict)
    """For every place, something that must be the same on all ranks."""
    tensors: dict[str, Split] = field(default_factory=dict)
    shard_digests: dict[int, bytes] = field(default_factory=dict)
    """Of the shards that other ranks hold too."""
    own: dict[str, bytes] = field(default_factory=dict)
    """Each `PerRank` value as an archive, without its large tensors."""


class Share:
    """One rank's view of the state. Making it calls `state_dict` methods, and reads no tensor."""

    def __init__(self, state: Any, step: int, rank: int, url: str) -> None:
        self.shards: list[torch.Tensor] = []
        self._report, self._rank, self._url = Report(step), rank, url
        self._numbers: dict[Any, int] = {}
        self._replicas: set[int] = set()
        self._common: dict[str, Any] = {}
        self._own: dict[str, Any] = {}
        self._devices: set[torch.device] = set()
        self.state = replaced(state, self._visit)
        for device in self._devices - {CPU, torch.device("meta")}:
            synchronize(device)  # Other threads read the tensors, and do not wait for our stream.

    def _visit(self, value: Any, place: str) -> Any:
        value, digests = self._opened(value), self._report.digests
        if isinstance(value, PerRank):
            self._own[place] = replaced(value.value, self._visit_own, _own_place(place, self._rank))
            digests[place] = "PerRank"
        elif ranks.is_distributed(value):
            try:
                shards = ranks.local_shards(value)
            except ValueError as error:
                raise _cannot_save(self._url, place, error) from None
            self._add(place, value, shards, ranks.has_replicas(value))
            digests[place] = tuple(value.size()), value.dtype
        elif members(value) is not None:
            digests[place] = type(value).__qualname__
        else:
            self._common[place], digests[place] = value, None
        return value

    def _visit_own(self, value: Any, place: str) -> Any:
        value = self._opened(value)
        if isinstance(value, PerRank) or ranks.is_distributed(value):
            raise _cannot_save(self._url, place, "it needs no PerRank around it. Take that away")
        is_plain = is_dense(value) and not (value.requires_grad or vars(value))
        if not (is_plain and type(value) is torch.Tensor and value.nbytes >= OWN_PART_BYTES):
            # Rank 0 gets a copy, and must not open this rank's device for it.
            return value.cpu() if is_plain else value
        self._add(place, value, [([0] * value.dim(), value)], False)
        return None

    def _opened(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and not ranks.is_distributed(value):
            self._devices.add(value.device)
        return value.state_dict() if is_stateful(value) else value

    def _add(
        self, place: str, whole: Any, shards: list[ranks.LocalShard], has_replicas: bool
    ) -> None:
        held = []
        for corner, tensor in shards:
            flags = tensor.dtype, tensor.device, tensor.is_conj(), tensor.is_neg()
            key = tensor.data_ptr() or id(tensor), tensor.shape, tensor.stride(), flags
            number = self._numbers.setdefault(key, len(self.shards))
            if number == len(self.shards):
                self.shards.append(tensor)
            if has_replicas:
                self._replicas.add(number)
            self._devices.add(tensor.device)
            held.append(Held(Box(tuple(corner), tuple(tensor.shape)), number))
        self._report.tensors[place] = Split(list(whole.size()), whole.dtype, held)

    def report(self) -> Report:
        def hash_value(place: str) -> None:
            try:
                report.digests[place] = digest(self._common[place])
            except Exception as error:
                cause = f"{printable(error)}. Save its state as plain data, or leave it out"
                raise _cannot_save(self._url, place, cause) from error

        def hash_shard(number: int) -> None:
            report.shard_digests[number] = tensor_digest(self.shards[number])

        report = self._report
        jobs = [partial(hash_shard, number) for number in self._replicas]
        for place, value in self._common.items():
            if is_dense(value) and value.nbytes >= OWN_PART_BYTES:
                jobs.append(partial(hash_value, place))
            else:
                hash_value(place)
        run_all(jobs, Storage.threads)
        for place, value in self._own.items():
            try:
                report.own[place] = api.dumps(value)
            except UnpicklableError as error:
                raise _cannot_save(self._url, place, str(error).partition(": ")[2]) from error
        return report


class Whole:
    """The state that rank 0 saves, and the shards that each rank must write for it."""

    def __init__(self, state: Any, reports: list[Report], url: str) -> None:
        self._reports, self._url = reports, url
        self._check_agreement()
        self.duties: list[list[tuple[ShardedTensor, Box, int]]] = [[] for _ in reports]
        """For each rank, the shards to write: their tensor, their box, and their number there."""
        self._loads = [0] * len(reports)
        self._tied: dict[str, ShardedTensor] = {}
        self.state = replaced(state, self._visit)

    def _check_agreement(self) -> None:
        first = self._reports[0]
        for rank, other in enumerate(self._reports):
            if other.step != first.step:
                raise UsageError(
                    f"{self._url}: rank 0 saves step {first.step}, but rank {rank} saves step "
                    f"{other.step}. Nothing was saved. Save the same step on every rank."
                )
            if other.digests != first.digests:
                ours, theirs = first.digests, other.digests
                places = (p for p in {**ours, **theirs} if ours.get(p) != theirs.get(p))
                raise self._differs(places, 0, rank)

    def _differs(self, places: Iterable[str], rank: int, other: int) -> UsageError:
        shown = [printable(place) or "the top" for place in places]
        more = f" and {len(shown) - _MOST_PLACES_SHOWN} more" * (len(shown) > _MOST_PLACES_SHOWN)
        return UsageError(
            f"{self._url}: the states of ranks {rank} and {other} differ at "
            f"{', '.join(shown[:_MOST_PLACES_SHOWN])}{more}, so nothing was saved. Give every rank "
            "the same keys, and wrap a value that is meant to differ in "
            "archiver.checkpoints.PerRank."
        )

    def _visit(self, value: Any, place: str) -> Any:
        if isinstance(value, PerRank):
            return AllRanks([self._own(place, rank) for rank in range(len(self._reports))])
        if ranks.is_distributed(value):
            return self._tensor(place, range(len(self._reports)))
        return value

    def _own(self, place: str, rank: int) -> Any:
        def visit(value: Any, inner: str) -> Any:
            return self._tensor(inner, [rank]) if inner in report.tensors else value

        report = self._reports[rank]
        value = api.loads(report.own[place], trusted=True)  # It is this job's own.
        return replaced(value, visit, _own_place(place, rank))

    def _tensor(self, place: str, among: Iterable[int]) -> Any:
        splits = {rank: self._reports[rank].tensors[place] for rank in among}
        shape, dtype, _ = next(iter(splits.values()))
        if 0 in shape:
            return torch.empty(shape, dtype=dtype, device=CPU)
        if tied := self._tied.get(key := repr(splits)):
            return tied
        holders: dict[Box, dict[int, int]] = {}
        for rank, split in splits.items():
            for box, number in split.held:
                holders.setdefault(box, {})[rank] = number
        try:
            tensor = self._tied[key] = ShardedTensor(shape, dtype, holders)
        except ValueError as error:
            cause = f"the shards do not make one tensor: {error}. Pass a process_group with all "
            raise _cannot_save(self._url, place, f"{cause}the ranks of its mesh") from None
        for box, numbers in holders.items():
            digests = {r: self._reports[r].shard_digests.get(n, r) for r, n in numbers.items()}
            first = min(numbers)
            if others := [rank for rank in numbers if digests[rank] != digests[first]]:
                raise self._differs([place], first, others[0])
            writer = min(numbers, key=self._loads.__getitem__)
            self._loads[writer] += torch.Size(box.shape).numel() * dtype.itemsize
            self.duties[writer].append((tensor, box, numbers[writer]))
        return tensor


def _own_place(place: str, rank: int) -> str:
    return f"{place}.value (rank {rank})"


def _cannot_save(url: str, place: str, cause: object) -> UnpicklableError:
    where = printable(place) or "the state"
    return UnpicklableError(f"{url}: cannot save {where}: {str(cause).rstrip('.')}.")
