"""`BatchReader`: a torch dataset of batches, over the tables of archives."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info

from archiver.arguments import whole_number
from archiver.container.encryption.keys import DecryptWith, identities
from archiver.container.format.chunk_codec import DIGESTS, FAST
from archiver.container.signing.keys import SignedBy, public_keys
from archiver.errors import ArchiveChangedError, UsageError, shown
from archiver.names import public
from archiver.storage import StorageOptions, is_file_object, options_by_path
from archiver.training import columns, order, sources
from archiver.training.batch import Batch
from archiver.training.order import Stretch
from archiver.training.recipe import Parsed, Piece, Recipe

_EPOCH, _IN_WORKERS = range(2)
_NOT_SET = -1
_MOST_WORKERS = 1 << 20


@dataclass
class _Position:
    epoch: int
    workers: int
    batches: int = 0


@public("archiver.training")
class BatchReader(IterableDataset):
    """A torch `IterableDataset` that reads the tables in archives, and yields `Batch` objects.

    Each rank, and each worker of a `DataLoader`, reads its own share of the rows. Give it to a
    `DataLoader` with `batch_size=None`, or iterate over it directly.

    Args:
        paths: The path or URL of an archive, or several. Their tables are read in this order.
        batch_size: The number of rows in a batch. Only a worker's last batch can have fewer.
        select: The key of a table, or of a dict or list of tables, as in `load`. By default, every
            table in the archive is read.
        features: A list of column names, or a dict from each feature's name to its settings:
            `"column"`, `"kind"`, `"group"`, `"delimiter"` and `"default"`. By default, every column
            that has no other use, except a pandas index that has no name.
        labels: Columns of numbers with no nulls. Integers and booleans become `int64`, and other
            numbers `float32`.
        sample_weights: Columns of numbers with no nulls. They become `float32`.
        reserves: Columns of any type, which are passed on as Arrow.
        seed: If given, the partitions and the rows within each are shuffled, in a new order for
            each epoch.
        even: Give all workers the same number of batches, which may leave out a few rows. See
            `slice_rows`.
        signed_by: Public keys, as in `load`. One of them must have signed each archive.
        decrypt_with: The private key for encrypted archives, as in `load`.
        storage_options: Credentials and settings for the back end of the URLs.

    Raises:
        ArchiveNotFoundError: There is no archive at a path.
        SelectionError: An archive has no such key, or a table has no such column.
        UsageError: An argument is not valid, an archive has no table, or a column's type does not
            fit its use.
        SignatureError: An archive is not signed by one of the keys in `signed_by`.
        DecryptionError: An archive is encrypted, and `decrypt_with` is missing or wrong.
        CorruptArchiveError: An archive is damaged.
    """

    def __init__(
        self,
        paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
        batch_size: int,
        *,
        select: Any = None,
        features: Mapping[str, Mapping[str, Any] | None] | Iterable[str] | None = None,
        labels: Iterable[str] = (),
        sample_weights: Iterable[str] = (),
        reserves: Iterable[str] = (),
        seed: int | None = None,
        even: bool = True,
        signed_by: SignedBy = None,
        decrypt_with: DecryptWith = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self._batch_size = whole_number("batch_size", batch_size, 1)
        self._seed = None if seed is None else whole_number("seed", seed, None)
        self._even = bool(even)
        self._recipe = Recipe(features, labels, sample_weights, reserves)
        listed, keys = _listed(paths), (public_keys(signed_by), identities(decrypt_with))
        self._tables = [
            table
            for path, options in zip(listed, options_by_path(listed, storage_options))
            for table in sources.describe(path, select, options, keys, self._recipe)
        ]
        data = " ".join(table.digest for table in self._tables)
        self._data_digest = DIGESTS[FAST](data.encode())
        # Shared, so that `set_epoch` reaches workers that persist from one epoch to the next.
        self._shared = torch.tensor([_NOT_SET, False], device="cpu").share_memory_()
        self._parent_rank: tuple[int, int] | None = None
        self._position: _Position | None = None
        self._resumed: torch.Tensor | None = None
        """After a state is loaded, which workers have gone on from it.

        Shared, since each epoch's new workers get a copy of this reader with that state in it.
        """

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch, which together with `seed` decides the order of later iterations.

        A position from `load_state_dict` is kept if it is in the same epoch.

        Args:
            epoch: The epoch's number, from 0.

        Raises:
            UsageError: `epoch` is not a whole number of at least 0.
        """
        if get_worker_info():  # A dataset that wraps this one counts epochs for its worker alone.
            self._shared = self._shared.clone()
        self._shared[_EPOCH] = epoch = whole_number("epoch", epoch)
        if self._position and self._position.epoch != epoch:
            self._position = self._resumed = None

    def state_dict(self) -> dict[str, Any]:
        """Record how far the latest iteration has come.

        Returns:
            A small dict of plain values, for `load_state_dict`.

        Raises:
            UsageError: The workers of a `DataLoader` are reading, so only they know the position.
                Use torchdata's `StatefulDataLoader`, and save its state.
        """
        if self._shared[_IN_WORKERS] and get_worker_info() is None:
            raise UsageError(
                "this BatchReader is being read by a loader's workers, so this process does not "
                "know its position. Use torchdata's StatefulDataLoader, and save the loader's "
                "state_dict()."
            )
        position = self._position or _Position(self._epoch(), self._place()[1])
        return {**self._identity(), **vars(position)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration continue from a saved position, in that position's epoch.

        Args:
            state: A result of `state_dict`.

        Raises:
            UsageError: `state` is not a reader's state, or was saved with a different `batch_size`,
                `seed` or `even`.
            ArchiveChangedError: The state was saved while reading different data.
        """
        identity = self._identity()
        names = {*identity, "epoch", "workers", "batches"}
        if not isinstance(state, Mapping) or not names <= state.keys():
            raise UsageError(f"{shown(state)} is not a BatchReader's state. Pass its state_dict().")
        for name, value in identity.items():
            if state[name] != value and name == "data":
                raise ArchiveChangedError(
                    f"{self._tables[0].where}: the state was saved while reading other tables. "
                    "Read the same archives in the same order, or begin the epoch again."
                )
            if state[name] != value:
                raise UsageError(
                    f"the state was saved with {name}={shown(state[name])}, and this BatchReader "
                    f"has {name}={value}. Make them the same, or begin the epoch again."
                )
        numbers = (whole_number(name, state[name]) for name in ("epoch", "workers", "batches"))
        self._position = saved = _Position(*numbers)
        workers = min(saved.workers, _MOST_WORKERS)  # A damaged state may claim any number.
        self._resumed = torch.zeros(workers, dtype=torch.bool, device="cpu").share_memory_()
        self._shared[_IN_WORKERS] = get_worker_info() is not None

    def __iter__(self) -> Iterator[Batch]:
        """Iterate over this worker's batches of one epoch.

        Raises:
            UsageError: A value does not fit its feature, or the loaded state was saved with a
                different number of workers.
            ArchiveChangedError: An archive was replaced or removed after the reader was made.
            CorruptArchiveError: An archive is damaged.
        """
        worker, workers = self._place()
        position = _Position(self._epoch(), workers)
        if self._resumed is not None and (saved := self._position):
            if saved.batches and saved.workers != workers:
                raise UsageError(
                    f"the state was saved with {saved.workers} workers over all ranks, and there "
                    f"are {workers} now. Use torchdata's StatefulDataLoader with the same number "
                    "of ranks and loader workers as before, or begin the epoch again."
                )
            if saved.workers != workers:
                position.epoch = saved.epoch
            elif not self._resumed[worker]:
                position = _Position(saved.epoch, workers, saved.batches)
                self._resumed[worker] = True
        self._position, self._resumed = position, None
        self._shared[_IN_WORKERS] = get_worker_info() is not None
        seeds = None if self._seed is None else (self._seed, position.epoch)
        bounds = [table.row_starts for table in self._tables]
        own = list(order.stretches(bounds, worker, workers, self._batch_size, self._even, seeds))
        rest = list(order.within(own, position.batches * self._batch_size, sys.maxsize))
        return self._batches(rest, seeds, position)

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker is in no process group, so it must be told its parent's rank.
        return {**vars(self), "_parent_rank": _group_rank() or self._parent_rank}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._shared.share_memory_()
        if self._resumed is not None:
            self._resumed.share_memory_()

    def _identity(self) -> dict[str, Any]:
        """What a saved position depends on."""
        return {
            "version": order.STATE_VERSION,
            "data": self._data_digest,
            "batch_size": self._batch_size,
            "seed": self._seed,
            "even": self._even,
        }

    def _epoch(self) -> int:
        if (epoch := int(self._shared[_EPOCH])) != _NOT_SET:
            return epoch
        return self._position.epoch if self._position else 0

    def _place(self) -> tuple[int, int]:
        """Return this worker's number among those of all ranks, and how many there are."""
        rank, ranks = _group_rank() or self._parent_rank or _launched_rank()
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        return rank * workers + worker, ranks * workers

    def _batches(
        self, stretches: list[Stretch], seeds: tuple[int, int] | None, position: _Position
    ) -> Iterator[Batch]:
        pieces: list[Piece] = []
        wanted, left = self._batch_size, sum(each.stop - each.start for each in stretches)
        with closing(self._prefetched(stretches, seeds)) as partitions:
            for parsed in partitions:
                start = 0
                while count := min(wanted, parsed.length - start):
                    pieces.append((parsed, start, start + count))
                    start, wanted, left = start + count, wanted - count, left - count
                    if not wanted or not left:
                        batch, pieces, wanted = self._recipe.collate(pieces), [], self._batch_size
                        position.batches += 1
                        yield batch

    def _prefetched(self, stretches: list[Stretch], seeds: tuple[int, int] | None) -> Any:
        """Yield each stretch, while a thread reads and parses the one after it."""
        with (
            closing(sources.OpenTables(self._recipe.columns)) as tables,
            ThreadPoolExecutor(1, "archiver") as thread,
        ):
            ahead = None
            for stretch in stretches:
                ready = ahead and ahead.result()
                ahead = thread.submit(self._read, tables, stretch, seeds)
                if ready:
                    yield ready
            if ahead:
                yield ahead.result()

    def _read(
        self, tables: sources.OpenTables, stretch: Stretch, seeds: tuple[int, int] | None
    ) -> Parsed:
        table = self._tables[stretch.table]
        rows = tables.read(table, stretch.partition)
        if seeds is None:
            return self._recipe.parse(rows[stretch.start : stretch.stop], table.where)
        shuffled = order.permutation(len(rows), *seeds, stretch.table, stretch.partition)
        own = pa.array(shuffled[stretch.start : stretch.stop])
        arrays = [columns.take(array, own) for array in rows.columns]
        return self._recipe.parse(
            pa.RecordBatch.from_arrays(arrays, schema=rows.schema), table.where
        )


def _listed(paths: Any) -> list[str]:
    is_one = isinstance(paths, str | bytes) or is_file_object(paths)
    listed = list(paths) if isinstance(paths, Iterable) and not is_one else [paths]
    if not listed:
        raise UsageError("paths is empty. Name at least one archive.")
    for path in listed:
        if not isinstance(path, str | os.PathLike):
            raise UsageError(
                f"paths has a {type(path).__name__}, and each worker must open the archive itself. "
                "Pass a path or a URL, or a list of them."
            )
    return [os.fsdecode(path) for path in listed]


def _group_rank() -> tuple[int, int] | None:
    is_in_group = dist.is_available() and dist.is_initialized()
    return (dist.get_rank(), dist.get_world_size()) if is_in_group else None


def _launched_rank() -> tuple[int, int]:
    """Return what a launcher such as torchrun has said, for a job that makes no process group."""
    rank, ranks = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(ranks)) if rank.isdecimal() and ranks.isdecimal() else (0, 1)
