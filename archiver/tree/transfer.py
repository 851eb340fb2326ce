"""Copy saved arrays, or boxes of them, into memory that already exists."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from archiver import limits
from archiver.checks import malformed
from archiver.codecs.arrays import tiles
from archiver.codecs.arrays.footprints import Footprint, rounds
from archiver.codecs.numpy.unloaded import NUMPY_HAS, Unloaded
from archiver.container.format.records import Store
from archiver.container.read.gather import Gather
from archiver.container.read.store_source import StoreSource
from archiver.pickling.formats.raw_data import RawData
from archiver.pickling.load.contents import Contents
from archiver.runtime.progress import Meter
from archiver.runtime.threads import run_all
from archiver.tree.arrays import stored_size
from archiver.tree.node import naming_damage


class Move(NamedTuple):
    saved: Unloaded
    target: Any
    """A NumPy array, or a dense tensor that has memory. It may have any strides and dtype."""
    corner: Sequence[int] | None = None
    """Where the target's box begins in the saved array, if it is not all of it."""


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def footprint(target: Any) -> Footprint:
    if not is_tensor(target):
        return Footprint.of_array(target)
    from archiver.codecs.torch import targets

    return targets.footprint(target)


def writer(saved: Unloaded, target: Any, gather: Gather) -> tiles.Writer:
    """Return a writer to an array or a tensor, and give `gather` the buffers that suit it."""
    if not is_tensor(target):
        return saved.writer(np.asarray(target))
    from archiver.codecs.torch import memory, targets

    gather.in_caller |= target.device.type in memory.SINGLE_THREADED
    if not target.is_cpu:
        gather.allocate = partial(targets.scratch, target.device)
    return targets.writer(saved, target)


def can_cast(saved: Unloaded, target: Any) -> bool:
    """Any number can be cast to any other, except a complex one to a real one."""
    if is_tensor(target):
        from archiver.codecs.torch import targets

        dtype = targets.dtype_of(saved)
        return dtype is not None and targets.can_cast(dtype, target.dtype)
    name = saved.dtype_name
    if saved.is_tensor and name not in NUMPY_HAS:
        if "bits" in name or name.endswith("_x2"):
            return False
        source = np.dtype("complex64" if "complex" in name else "float32")
    else:
        source = saved.item_dtype
    return _can_cast_dtype(source, target.dtype)


def can_assign(value: Any, target: Any) -> bool:
    """Like `can_cast`, for a loaded array of the target's library, such as a sparse one."""
    if not is_tensor(target):
        return _can_cast_dtype(value.dtype, target.dtype)
    from archiver.codecs.torch import targets

    if value.is_quantized or target.is_quantized:
        return value.dtype == target.dtype
    has_room = value.layout == target.layout or targets.has_memory(target)
    return has_room and targets.can_cast(value.dtype, target.dtype)


def _can_cast_dtype(source: np.dtype[Any], target: np.dtype[Any]) -> bool:
    if all(np.can_cast(each, np.clongdouble, "same_kind") for each in (source, target)):
        return source.kind != "c" or target.kind == "c"
    return np.can_cast(source, target) and source.names == target.names


def check_repeats(saved: Unloaded, items: int, url: str) -> None:
    """Call this before allocating memory for some of a saved array's items."""
    limits.REPEATED_BYTES.check(items * saved.itemsize - stored_size(saved), url)


def check_sums(arrays: Iterable[Unloaded], threads: int) -> None:
    """Check the sums of a `torch.save` file, except those that one read of an array will check.

    A sum covers a whole storage, so a large one has to be read twice.
    """
    sources = {
        source
        for array in arrays
        if isinstance(source := array.source, RawData)
        and not (array.nbytes == source.size() and array.is_one_read)
    }
    run_all((source.check for source in sources), threads)


def threads_for(contents: Contents) -> int:
    if contents.reader:
        return contents.reader.container.threads
    return next((location.storage.threads for location in contents.files.values()), 1)


class Transfer:
    """Reads from one open archive or file. A chunk that fails its digest reaches no target."""

    def __init__(self, contents: Contents, verify: bool = True, meter: Meter | None = None) -> None:
        self._contents, self._verify, self._meter = contents, verify, meter or Meter()
        self.has_begun = False
        """Whether any target may have changed."""

    def run(self, moves: Sequence[Move]) -> None:
        """Fill the targets, all in one parallel batch. Where they overlap, the last one wins.

        Each box must lie inside its saved array, and each dtype must have a cast to its target's.
        """
        contents, reader = self._contents, self._contents.reader
        contents.check_open()
        sources = list(dict.fromkeys(move.saved.tiled.source for move in moves))
        threads = threads_for(contents)
        with ExitStack() as held:
            held.enter_context(naming_damage(contents))
            read = None
            if reader:
                stores = (Store("", {}, s.chunks) for s in sources if isinstance(s, StoreSource))
                read = partial(held.enter_context(reader.pinned(stores)).read, verify=self._verify)
            elif self._verify:
                check_sums((move.saved for move in moves), threads)
            groups = rounds([footprint(move.target) for move in moves])
            with malformed(contents.url, "a view"):
                gathers = [self._planned([moves[number] for number in each]) for each in groups]
            if tensors := [move.target for move in moves if is_tensor(move.target)]:
                from archiver.codecs.torch import targets

                held.enter_context(targets.changing(tensors))
            for gather in gathers:
                self.has_begun = True
                gather.run(threads, self._meter, read)

    def _planned(self, moves: list[Move]) -> Gather:
        gather, plain = Gather(), self._contents.plain
        is_unchecked = plain.format == "safetensors file" if plain else not self._verify
        for saved, target, corner in moves:
            starts = [0] * len(saved.shape) if corner is None else corner
            box = [range(start, start + count) for start, count in zip(starts, target.shape)]
            if all(box):
                tiles.ask(gather, saved.tiled, box, writer(saved, target, gather), is_unchecked)
        return gather
