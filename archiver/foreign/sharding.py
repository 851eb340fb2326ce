"""Write tensors as safetensors shards with an index, in the layout of the Hugging Face Hub.

Invariant: a reader finds the whole old model or the whole new one. The index is written last, and
no shard is changed while an index names it.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from archiver.codecs.numpy.unloaded import Unloaded
from archiver.container.files.opening import NewPath
from archiver.errors import PathInUseError, storage_errors
from archiver.foreign.arrays import safetensors_files
from archiver.foreign.output import exists_error, replacing_at
from archiver.runtime.progress import Meter
from archiver.storage import StorageOptions, locate
from archiver.storage.base import Location

_SUFFIX = ".safetensors"
_MAX_INDEX_BYTES = 100_000_000

_Shard = dict[str, Unloaded]


def write(
    arrays: _Shard,
    metadata: Mapping[str, Any],
    path: Any,
    max_shard_size: int,
    meter: Meter,
    storage_options: StorageOptions,
) -> None:
    """`path` is the single file that the shards stand for, or else a folder for `model-*`."""
    folder, name = os.fsdecode(path), f"model{_SUFFIX}"
    if folder.lower().endswith(_SUFFIX):  # The file is not resolved: in a cache, it is a link.
        folder, name = os.path.split(folder)
    model = _Model(locate(folder or ".", storage_options), name, isinstance(path, NewPath))
    with storage_errors(model.file(name).url, "write the model"):
        model.write(_split(arrays, max_shard_size), metadata, meter)


def _split(arrays: _Shard, limit: int) -> list[_Shard]:
    """Fill shards in order. A tensor above the limit gets a shard of its own."""
    shards: list[_Shard] = [{}]
    size = 0
    for name, array in arrays.items():
        if shards[-1] and size + array.nbytes > limit:
            shards.append({})
            size = 0
        shards[-1][name] = array
        size += array.nbytes
    return shards


class _Model:
    """The files of one model, in a folder that may hold others, such as its `config.json`."""

    def __init__(self, folder: Location, name: str, create_only: bool) -> None:
        self._folder, self._storage, self._create_only = folder, folder.storage, create_only
        self._single, self._index, self._stem = name, f"{name}.index.json", name[: -len(_SUFFIX)]

    def file(self, name: str) -> Location:
        return self._folder._replace(path=self._folder.child(name))

    def write(self, shards: list[_Shard], metadata: Mapping[str, Any], meter: Meter) -> None:
        usual = self._names(self._stem, len(shards)) if len(shards) > 1 else [self._single]
        present = self._storage.entries(self._folder.path)
        for name in sorted(present.keys() & {self._single, self._index, *usual}):
            if present[name] is None:
                raise PathInUseError(f"{self.file(name).url}: this is a folder. Move it away.")
            if self._create_only:
                raise exists_error(self.file(name).url)
        old = self._indexed() if self._index in present else set()
        if len(shards) == 1:
            with replacing_at(self.file(self._single), self._create_only) as file:
                safetensors_files.write(shards[0], metadata, file, meter)
            self._delete([self._index, *old])
            return
        is_taken = not old.isdisjoint(usual)
        names = (
            self._names(f"{self._stem}-{os.urandom(4).hex()}", len(shards)) if is_taken else usual
        )
        self._commit(names, shards, metadata, meter)
        self._delete([self._single, *old])  # Readers prefer the single file to an index.
        if is_taken:
            self._rename(names, usual, shards)

    def _names(self, stem: str, count: int) -> list[str]:
        return [f"{stem}-{n:05}-of-{count:05}{_SUFFIX}" for n in range(1, count + 1)]

    def _indexed(self) -> set[str]:
        """Return the shards that the present index names. No other file is ours to delete."""
        data = self._storage.read(self.file(self._index).path, _MAX_INDEX_BYTES).data
        pattern = rf"{re.escape(self._stem)}(-[0-9a-f]{{8}})?-\d+-of-\d+\{_SUFFIX}"
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return {
                name
                for name in json.loads(data)["weight_map"].values()
                if re.fullmatch(pattern, name)
            }
        return set()

    def _commit(
        self, names: list[str], shards: list[_Shard], metadata: Mapping[str, Any], meter: Meter
    ) -> None:
        written = []
        old = (self._storage.access(self.file(each).path) for each in (self._single, self._index))
        access = next(filter(None, old), None)
        try:
            for name, shard in zip(names, shards):
                with replacing_at(self.file(name), self._create_only) as file:
                    safetensors_files.write(shard, metadata, file, meter)
                written.append(name)
                self._storage.set_access(self.file(name).path, access)
            self._write_index(names, shards)
        except BaseException:
            with suppress(OSError):  # The first failure is the one to report.
                has_index = self._storage.kind(self.file(self._index).path)
                if not has_index or self._indexed().isdisjoint(written):
                    self._delete(written)
            raise

    def _write_index(self, names: list[str], shards: list[_Shard]) -> None:
        size = sum(array.nbytes for shard in shards for array in shard.values())
        places = {key: name for name, shard in zip(names, shards) for key in shard}
        index = {"metadata": {"total_size": size}, "weight_map": places}
        with replacing_at(self.file(self._index), self._create_only) as file:
            file.write(json.dumps(index, indent=2).encode() + b"\n")

    def _rename(self, names: list[str], usual: list[str], shards: list[_Shard]) -> None:
        """Give the shards their usual names, where the storage can link or copy them itself."""
        sizes = self._storage.entries(self._folder.path)
        for name, wanted in zip(names, usual):
            if not self._storage.copy(
                self.file(name), self.file(wanted).path, sizes[name] or 0, None
            ):
                self._delete(usual)
                return
        self._storage.sync(self._folder.path)
        self._write_index(usual, shards)
        self._delete(names)

    def _delete(self, names: list[str]) -> None:
        for name in names:
            self._storage.delete(self.file(name).path)
        self._storage.sync(self._folder.path)
