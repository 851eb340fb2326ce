"""`LazyArray`: a saved array or tensor, of which any part can be read."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from archiver.checks import malformed
from archiver.codecs.arrays import indexing, tiles
from archiver.codecs.core import packages
from archiver.codecs.numpy.unloaded import NUMPY_HAS, Unloaded
from archiver.container.format.records import CHUNK_BYTES
from archiver.container.read.gather import Gather
from archiver.container.read.reader import DamagedChunksError
from archiver.errors import (
    AlteredError,
    ArgumentTypeError,
    CorruptArchiveError,
    OutOfMemoryError,
    UsageError,
    printable,
    shown,
    translates_errors,
)
from archiver.names import public
from archiver.pickling.load.contents import Contents
from archiver.runtime.progress import Meter
from archiver.storage.fileobj import MemorySource
from archiver.tree import transfer
from archiver.tree.transfer import is_tensor


class Origin(NamedTuple):
    """What a lazy array knows of its archive."""

    where: str
    threads: int
    held: Contents | None
    """The archive, if the array can be read only while that is open."""


@public("archiver")
class LazyArray:
    """A saved array or tensor that is read only when you index it. Get it from `Archive.lazy`.

    An index reads and verifies only the chunks that hold its items, and nothing is cached. Threads
    can share a `LazyArray`, and it can be pickled for other processes.

    Raises:
        ArchiveChangedError: On a read, if the archive has been replaced or removed.
        CorruptArchiveError: On a read, if a chunk that it needs is damaged.
    """

    def __init__(self, saved: Unloaded, library: str, origin: Origin) -> None:
        self._saved, self._library, self._origin = saved, library, origin
        self._shape = tuple(saved.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return self._shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._shape)

    @property
    def dtype(self) -> Any:
        """The type of the items, as an object of the library that saved the array."""
        if not self._saved.is_tensor:
            return self._saved.dtype
        with _failures(self._origin.where):
            from archiver.codecs.torch.values import constant

            return constant(self._saved.dtype)

    def __len__(self) -> int:
        """Return the length of the first axis.

        Raises:
            ArgumentTypeError: The array has no axes.
        """
        if not self._shape:
            raise ArgumentTypeError(
                f"{self._origin.where} has no axes, so it has no len(). Use read()."
            )
        return self._shape[0]

    def __iter__(self) -> Iterator[Any]:
        """Iterate over the first axis. Several chunks are read at a time.

        Raises:
            ArgumentTypeError: The array has no axes.
            ArchiveChangedError: The archive has been replaced or removed since it was opened.
            CorruptArchiveError: A chunk is damaged.
        """
        step = max(4 * CHUNK_BYTES * len(self) // max(self._saved.nbytes, 1), 1)
        return (row for at in range(0, len(self), step) for row in self[at : at + step])

    def read(self, dtype: Any = None, device: Any = None) -> Any:
        """Read the whole array.

        Args:
            dtype: A dtype of the array's library. Each chunk is cast as it is read.
            device: Where to put a tensor, by default on the CPU. For JAX, a device or a sharding.

        Returns:
            A new array of the library that saved it: NumPy, torch or JAX.

        Raises:
            UsageError: There is no such dtype or device, or the items cannot be cast.
            ArchiveChangedError: The archive has been replaced or removed since it was opened.
            CorruptArchiveError: A chunk is damaged.
            OutOfMemoryError: The array does not fit in memory.
        """
        with _failures(self._origin.where):
            result = self._new(self._shape, dtype, device, self._library == "torch")
            self._fill(result, None)
            return self._of_library(result, device)

    def __getitem__(self, index: Any) -> Any:
        """Read a part of the array.

        Args:
            index: Ints, slices with any step, `...`, None, and at most one list of rows or boolean
                mask.

        Returns:
            A new array of the library that saved it: NumPy, torch or JAX.

        Raises:
            SelectionError: An index is out of range. This is also an `IndexError`.
            ArgumentTypeError: The index is of another kind, or has more than one list.
            ArchiveChangedError: The archive has been replaced or removed since it was opened.
            CorruptArchiveError: A chunk that the read needs is damaged.
            OutOfMemoryError: The part does not fit in memory.
        """
        wanted, flips, rest = indexing.split(index, self._shape, self._origin.where)
        with _failures(self._origin.where):
            result = self._new([*map(len, wanted)], None, None, self._library == "torch")
            self._fill(result, wanted, flips)
            return self._of_library(result[rest], None)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        saved, where = self._saved, self._origin.where
        if copy is False:
            raise UsageError(f"{where} has to be read into new memory. Leave out copy=False.")
        if dtype is None and saved.is_tensor and saved.dtype not in NUMPY_HAS:
            raise ArgumentTypeError(
                f"{where} has the dtype {saved.dtype}, which NumPy lacks. Pass dtype=np.float32, "
                "or use read() for a tensor."
            )
        with _failures(where):
            result = self._new(self._shape, saved.dtype if dtype is None else dtype, None, False)
            self._fill(result, None)
            return result

    def _new(self, shape: Sequence[int], dtype: Any, device: Any, as_tensor: bool) -> Any:
        saved, where = self._saved, self._origin.where
        if self._origin.held:
            self._origin.held.check_open()
        if (count := math.prod(shape)) * saved.itemsize > CHUNK_BYTES:
            transfer.check_repeats(saved, count, where)
        try:
            if as_tensor:
                from archiver.codecs.torch import targets

                chosen = self.dtype if dtype is None else dtype
                result = targets.new_tensor(shape, chosen, targets.checked_device(device))
            elif self._library == "numpy" and device not in (None, "cpu"):
                raise UsageError(
                    f"{where} is a NumPy array, which has no device. Leave out device=."
                )
            else:  # The padding of records is never written.
                chosen = saved.dtype if dtype is None else np.dtype(dtype)
                result = (np.zeros if chosen.names else np.empty)(shape, chosen)
        except TypeError:
            raise ArgumentTypeError(
                f"{where}: dtype={shown(dtype)} is not a dtype of {self._library}."
            ) from None
        except (RuntimeError, ValueError) as error:  # That is how they refuse a size.
            if isinstance(error, UsageError):
                raise
            raise MemoryError from error
        if dtype is not None and not transfer.can_cast(saved, result):
            raise UsageError(
                f"{where} has the dtype {printable(saved.dtype_name)}, which {result.dtype} cannot "
                "hold. Read it as it is, and convert it yourself."
            )
        return result

    def _fill(self, result: Any, wanted: list[tiles.Picks] | None, flips: Any = ...) -> None:
        saved, gather, threads = self._saved, Gather(), self._origin.threads
        if not result.nbytes or getattr(result, "is_meta", False):
            return
        if wanted is None or tuple(result.shape) == self._shape:
            transfer.check_sums([saved], threads)
        writer = transfer.writer(saved, result, gather)
        if wanted is None and writer.raw is not None and saved.is_one_read:
            saved.source.read_into(saved.offset, [writer.raw.reshape(-1).view(np.uint8).data])
            return
        if is_backwards := wanted is not None and slice(None, None, -1) in flips:
            # Read the bytes as they are stored, which NumPy can do backwards, and then convert.
            raw = np.empty(result.shape, tiles.raw_dtype(saved.itemsize))
            last, writer = writer, tiles.Writer(raw[flips].__setitem__, raw[flips])
        with malformed(self._origin.where, "a view"):
            tiles.ask(gather, saved.tiled, wanted or [*map(range, self._shape)], writer, True)
        if is_tensor(result) and not result.is_cpu:
            from archiver.codecs.torch import targets

            with targets.changing([result]):
                gather.run(threads, Meter())
        else:
            gather.run(threads, Meter())
        if is_backwards:
            last.put((...,), raw)

    def _of_library(self, result: Any, device: Any) -> Any:
        """Turn a NumPy array into a JAX array, if that was saved and JAX is installed."""
        if self._library != "jax":
            return result
        try:
            from archiver.codecs.jax import shardings
        except ModuleNotFoundError as error:
            if error.name != "jax" or device is not None:
                raise
            return result
        try:
            return shardings.put(np.asarray(result), shardings.placement_on(device))
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"{self._origin.where}: JAX cannot hold it as {result.dtype} with "
                f"device={shown(device)}: {printable(error)}"
            ) from error

    def __reduce__(self) -> Any:
        saved = self._saved
        if self._origin.held:
            raise UsageError(
                f"{self._origin.where} cannot be pickled, because its file cannot be opened again. "
                "Open an archive, or a file that is not compressed, by its path or its URL."
            )
        if isinstance(saved.source, MemorySource):
            data = bytes(saved.source.read(0, saved.source.size()))
            return _in_memory, (data, saved.with_source(None), self._library, self._origin)  # type: ignore[arg-type]
        return LazyArray, (saved, self._library, self._origin)

    def __repr__(self) -> str:
        dtype = printable(self._saved.dtype_name)
        return f"<LazyArray {self._library} {dtype} {printable(list(self._shape))}>"


def _in_memory(data: bytes, saved: Unloaded, library: str, origin: Origin) -> LazyArray:
    return LazyArray(saved.with_source(MemorySource(data)), library, origin)


@translates_errors
def _failures(where: str) -> Iterator[None]:
    try:
        yield
    except DamagedChunksError as error:
        kind = AlteredError if isinstance(error, AlteredError) else CorruptArchiveError
        raise kind(f"{where}: {error.cause}. Restore the archive from a copy.") from None
    except MemoryError as error:
        raise OutOfMemoryError(
            f"{where}: there is not enough memory for that much of it. Read a smaller part."
        ) from error
    except ModuleNotFoundError as error:
        raise packages.missing(where, error, {}) from error
