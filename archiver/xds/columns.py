"""One zarr array of a dask-ms store: its metadata, and the reading and writing of its regions."""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise, product
from typing import Any

import numpy as np
import zarr
from zarr.storage import StorePath

from archiver import api
from archiver.checks import require
from archiver.codecs.arrays.blocks import bytes_of
from archiver.codecs.zarr import build_numcodec
from archiver.errors import ArchiveError, UntrustedError, UsageError, printable
from archiver.storage.base import Buffer
from archiver.xds import layout
from archiver.xds.folders import ARRAY, ATTRIBUTES, Folder, FolderStore, check_codecs, unfinished

UNFINISHED = ".unfinished-v1"
"""An empty marker file. It is in a column's folder from the moment that the column is created or
first changed, until the write ends."""

Region = tuple[slice, ...]

_OBJECT_CODECS = ("pickle", "json2", "vlen-utf8", "vlen-bytes")
_COMPRESSOR = {"id": "blosc", "cname": "lz4", "clevel": 5, "shuffle": 1, "blocksize": 0}


def regions(chunks: Sequence[Sequence[int]]) -> Iterator[Region]:
    """Yield the region of each block of a dask array, in row-major order."""
    return product(*([slice(*ends) for ends in pairwise([0, *accumulate(c)])] for c in chunks))


def new_metadata(shape: Sequence[int], chunks: Sequence[int], dtype: Any) -> dict[str, Any]:
    return {
        "zarr_format": 2,
        "shape": list(shape),
        "chunks": list(chunks),
        "dtype": dtype.str,
        "order": "C",
        "fill_value": None,
        "compressor": _COMPRESSOR,
        "filters": [{"id": "vlen-utf8"}] if dtype.hasobject else None,
    }


class Column:
    """One zarr array. It can be pickled.

    This class encodes and decodes object arrays itself, because zarr-python 3 cannot read those
    that use the pickle or JSON codec.
    """

    def __init__(
        self, folder: Folder, metadata: dict[str, Any], attributes: dict[str, Any]
    ) -> None:
        self.folder, self.metadata, self.attributes = folder, metadata, attributes
        with folder.malformed("the array's metadata"):
            self.shape, self.chunks = tuple(metadata["shape"]), tuple(metadata["chunks"])
            require(all(type(n) is int and n >= 0 for n in self.shape), "bad shape")
            require(all(type(n) is int and n >= 0 for n in self.chunks), "bad chunks")
            require(0 in self.shape or 0 not in self.chunks, "bad chunks")
            self.chunks = tuple(max(length, 1) for length in self.chunks)
            own = attributes[layout.OWN]
            self.dims = tuple(own["dims"])
            require(all(type(dim) is str for dim in self.dims), "bad dims")
            require(len(self.dims) == len(self.shape) == len(self.chunks), "bad dims")
            require(own["array_type"] in (layout.NUMPY, layout.DASK), "unknown array_type")
            self.is_lazy, self.is_coordinate = (
                own["array_type"] == layout.DASK,
                own.get("coordinate"),
            )
            self.attrs = {key: value for key, value in own.items() if key not in layout.RESERVED}
            self._separator = metadata.get("dimension_separator") or "."
            require(self._separator in (".", "/"), "bad dimension_separator")
            if metadata["dtype"] == "|O":
                (self._codec,), self.dtype = metadata["filters"], np.dtype(object)
                check_codecs({"compressor": metadata["compressor"]}, folder.url)
                require(self._codec["id"] in _OBJECT_CODECS, "its objects have an unknown codec")
            else:
                check_codecs(metadata, folder.url)
                self.dtype = self._array(writing=False).dtype

    @classmethod
    def at(cls, folder: Folder) -> Column | None:
        """Return None if the folder holds no array."""
        metadata = folder.get_json(ARRAY)
        return cls(folder, metadata, folder.get_json(ATTRIBUTES)) if metadata else None

    @property
    def takes_only_text(self) -> bool:
        return self.dtype.hasobject and self._codec["id"] != "vlen-bytes"

    def positions(self, region: Region) -> Iterator[tuple[int, ...]]:
        """Yield the position of each chunk that a region touches."""
        if all(span.start < span.stop for span in region):
            pairs = zip(region, self.chunks)
            yield from product(*(range(s.start // n, -(-s.stop // n)) for s, n in pairs))

    def check_finished(self) -> None:
        """Raise if the column has the `UNFINISHED` marker, or lacks a chunk.

        dask-ms writes no marker. It does write every chunk, so a gap shows an unfinished write.
        """
        names = self.folder.entries()
        check_unmarked(self.folder, UNFINISHED in names)
        if self._separator == "." or len(self.shape) < 2:
            # Bound the work by the number of files, since the metadata may claim a huge shape.
            most = (min(size, n * (len(names) + 1)) for size, n in zip(self.shape, self.chunks))
            for key in map(self._key, self.positions(tuple(slice(0, size) for size in most))):
                if key not in names:
                    raise unfinished(self.folder, f"the chunk {key} is missing")

    def read(self, region: Region) -> Any:
        shape = [span.stop - span.start for span in region]
        with self.folder.malformed("a chunk"):
            if 0 in shape:
                return np.empty(shape, self.dtype)
            if not self.dtype.hasobject:
                return np.asarray(self._array(writing=False)[region], self.dtype)
            values = np.empty(shape, object)
            for position in self.positions(region):
                inner: list[Any] = [...]
                outer: list[Any] = [...]
                for index, length, span in zip(position, self.chunks, region):
                    start = index * length
                    low, high = max(start, span.start), min(start + length, span.stop)
                    inner.append(slice(low - start, high - start))
                    outer.append(slice(low - span.start, high - span.start))
                values[tuple(outer)] = self._read_objects(self._key(position))[tuple(inner)]
            return values

    def write(self, region: Region, values: Any, *_after: object) -> None:
        """Write the whole of one chunk.

        The column is not touched or marked unfinished until a chunk differs from what is stored.
        Otherwise a failed write of one column would leave its coordinates unfinished too, and
        every other column that uses them would become unreadable.
        """
        values = checked_block(values, self.dtype, self.folder.url)
        if values.shape != (shape := tuple(span.stop - span.start for span in region)):
            raise UsageError(
                f"{self.folder.url}: a block has the shape {values.shape}, but the dask "
                f"array's chunks say {shape}. Give the array the correct chunks=."
            )
        if not values.size:
            return
        is_marked = self.folder.has(UNFINISHED)
        if not is_marked and self._is_unchanged(region, values):
            return
        data = self._encode_objects(values) if self.dtype.hasobject else None
        if not is_marked:
            self.folder.put(UNFINISHED, b"")
        if data is None:
            self._array(writing=True)[region] = values
        else:
            self.folder.put(self._key(next(self.positions(region))), data)

    def finish(self, *_after: object) -> Any:
        self.folder.delete(UNFINISHED)
        return np.array(True)

    def _is_unchanged(self, region: Region, values: Any) -> bool:
        try:
            stored = self.read(region)
        except ArchiveError:  # The stored chunk is unreadable, and writing will repair it.
            return False
        if self.dtype.hasobject:
            pairs = zip(stored.flat, values.flat)
            return all(a is b or (type(a) is type(b) is str and a == b) for a, b in pairs)
        old, new = (bytes_of(np.ascontiguousarray(each)) for each in (stored, values))
        return np.array_equal(old, new)

    def _key(self, position: tuple[int, ...]) -> str:
        return self._separator.join(map(str, position)) or "0"

    def _array(self, *, writing: bool) -> Any:
        store = FolderStore(self.folder, read_only=not writing, strict=not writing)
        metadata: Any = {**self.metadata, "chunks": self.chunks, "zarr_format": 2}
        config: Any = {"write_empty_chunks": True}
        return zarr.Array(zarr.AsyncArray(metadata, StorePath(store), config))

    def _read_objects(self, key: str) -> Any:
        if (data := self.folder.get(key)) is None:
            raise unfinished(self.folder, f"the chunk {key} is missing")
        if compressor := self.metadata["compressor"]:
            data = build_numcodec(None, compressor).decode(data)
        if self._codec["id"] == "pickle":
            values = self._unpickle(key, bytes(data))
        else:
            values = build_numcodec(None, self._codec).decode(data)
        require(type(values) is np.ndarray, "it is not an array")
        return values.reshape(-1, order="A").reshape(self.chunks, order=self.metadata["order"])

    def _unpickle(self, key: str, data: bytes) -> Any:
        try:
            return api.loads(data)
        except UntrustedError as error:
            raise UntrustedError(
                f"{self.folder.url}: the chunk {key} is a pickle that could run code: it names "
                f"{printable(', '.join(error.names))}. To leave the column out, read the store "
                "with archiver.xds.xds_from_zarr and columns=.",
                error.names,
            ) from None
        except ArchiveError as error:
            raise ValueError(str(error).partition(": ")[2]) from error

    def _encode_objects(self, values: Any) -> Buffer:
        if self.takes_only_text:
            check_text(values, self.folder.url)
        chunk = np.empty(self.chunks, object, self.metadata["order"])
        chunk[...] = b"" if self._codec["id"] == "vlen-bytes" else ""
        corner: Any = (*map(slice, values.shape), ...)
        chunk[corner] = values
        if self._codec["id"] == "pickle":
            data = pickle.dumps(chunk, 4)
        else:
            data = build_numcodec(None, self._codec).encode(chunk)
        compressor = self.metadata["compressor"]
        return bytes(build_numcodec(None, compressor).encode(data) if compressor else data)


def checked_block(values: Any, dtype: Any, url: str) -> Any:
    """Return a dask block as `dtype`. Raise if it has masked values, or cannot be cast safely.

    A block may differ from what its dask array declares, and zarr would silently lose data.
    """
    if np.ma.is_masked(values):
        cause = "has masked values, which zarr cannot hold. Fill them"
    elif not np.can_cast((values := np.asarray(values)).dtype, dtype):
        cause = f"has the dtype {values.dtype}, but its dask array says {dtype}. Correct its dtype="
    else:
        return values.astype(dtype, copy=False)
    raise UsageError(f"{url}: a block {cause}.")


def check_text(values: Any, url: str) -> None:
    for item in values.flat:
        if not isinstance(item, str):
            raise UsageError(
                f"{url}: a column of objects may hold only strings, and this one has a "
                f"{type(item).__name__}. Convert it, or save the Dataset with archiver.dump."
            )


def check_unmarked(folder: Folder, is_marked: bool) -> None:
    if is_marked:
        remedy = f" To read the chunks as they are, delete its file {UNFINISHED}."
        raise unfinished(folder, "it failed, is still running, or was never computed", remedy)
