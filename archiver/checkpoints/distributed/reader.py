"""`Reader`: load an archive through `torch.distributed.checkpoint`."""

from __future__ import annotations

import dataclasses
import io
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.checkpoint import LoadPlan, LoadPlanner, Metadata, StorageReader
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadItemType
from torch.futures import Future

from archiver import kinds
from archiver.checks import malformed
from archiver.codecs.arrays.casts import LossyCasts
from archiver.codecs.torch import boxes
from archiver.codecs.torch.boxes import Box
from archiver.codecs.torch.memory import CPU, SINGLE_THREADED, synchronize
from archiver.codecs.torch.tensors import dense_dtype
from archiver.codecs.torch.values import constant
from archiver.container.encryption.keys import DecryptWith, identities
from archiver.container.format.records import View
from archiver.container.read.reader import Read
from archiver.container.signing.keys import SignedBy, public_keys
from archiver.errors import UsageError
from archiver.names import public
from archiver.pickling.load.contents import Contents
from archiver.pickling.load.loading import Building
from archiver.pickling.load.options import LoadOptions
from archiver.pickling.load.trust import Trusted
from archiver.storage import StorageOptions
from archiver.storage.base import replaced_error
from archiver.tree.node import first_dump, naming_damage
from archiver.tree.selection import select

_TENSOR_KINDS = {kinds.PREFIX + name for name in ("torch_tensor", "torch_boxes", "torch_empty")}


@public("archiver.checkpoints.distributed")
class Reader(StorageReader):
    """The `storage_reader=` for `load` of `torch.distributed.checkpoint`.

    Each rank reads only the chunks that it needs. Tensors keep their dtypes, and a cast that can
    lose precision or range gives a warning. torch calls the methods, and wraps their errors in its
    `CheckpointException`.

    Args:
        path: An archive that `Writer` has saved.
        trusted: As in `archiver.load`, for the values that are not tensors.
        verify: As in `archiver.load`.
        rename: As in `archiver.load`, for the values that are not tensors.
        signed_by: The public keys, of which one must have signed the archive.
        decrypt_with: A private key for an encrypted archive.
        storage_options: Options for the back end of the URL.

    Raises:
        UsageError: An argument is not valid.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        trusted: Trusted = (),
        verify: bool = True,
        rename: Mapping[str, Any] | None = None,
        signed_by: SignedBy = None,
        decrypt_with: DecryptWith = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self._path, self._storage_options = path, storage_options
        self._keys = public_keys(signed_by), identities(decrypt_with)
        self._options = LoadOptions(trusted=trusted, verify=verify, rename=rename)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        """Return whether `checkpoint_id` is a path or a URL."""
        return isinstance(checkpoint_id, str | os.PathLike)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        """Use `checkpoint_id` as the path, if it is given."""
        self._path = checkpoint_id or self._path

    def read_metadata(self) -> Metadata:
        """Open the archive, and describe its tensors and other values."""
        self._contents = contents = Contents(self._path, self._storage_options, *self._keys)
        paths = contents.manifest.content.distributed_keys if contents.manifest else None
        if contents.reader is None or paths is None:
            contents.close()
            raise UsageError(
                f"{contents.url}: this was not saved through distributed.Writer. Read it with "
                "archiver.load, or with Checkpoints.restore_into."
            )
        self._reader, root = contents.reader, first_dump(contents)
        with malformed(contents.url, "the list of keys"):
            self._nodes = {name: select(root, path) for name, path in paths.items()}
            self._views = {
                name: node.view
                for name, node in self._nodes.items()
                if getattr(node.raw, "name", None) in _TENSOR_KINDS
            }
            about = {name: _describe(self._views.get(name)) for name in paths}
        return Metadata(about, planner_data=paths)

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        """Do nothing, since `read_metadata` has opened the archive."""

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        """Note in the plan which archive this rank has opened."""
        return dataclasses.replace(plan, storage_data=self._reader.manifest.content_digest)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        """Check that all ranks have opened the same archive."""
        if len({plan.storage_data for plan in plans}) > 1:  # The ranks would mix two saves.
            raise replaced_error(self._contents.url)
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        """Fill this rank's tensors, and load the other values."""
        values = [item for item in plan.items if item.type is LoadItemType.BYTE_IO]
        with naming_damage(self._contents):
            # One list, so that all missing trust is named at once, before any tensor changes.
            wanted = [self._nodes[item.storage_index.fqn].raw for item in values]
            built = Building(self._contents, self._options).build(wanted)
        tensors = [item for item in plan.items if item.type is not LoadItemType.BYTE_IO]
        targets = [planner.resolve_tensor(item).detach() for item in tensors]
        with malformed(self._contents.url, "a tensor's record"):
            reads = [read for pair in zip(tensors, targets) for read in self._reads(*pair)]
        # The copies run on other threads, whose streams do not wait for the caller's.
        devices = {target.device for target in targets} - {CPU, torch.device("meta")}
        for device in devices:
            synchronize(device)
        in_caller = any(target.device.type in SINGLE_THREADED for target in targets)
        read = self._reader.read_in_caller if in_caller else self._reader.read
        with naming_damage(self._contents):
            read(reads, verify=self._options.verify)
        for device in devices:
            synchronize(device)
        casts = LossyCasts()
        for item, target in zip(tensors, targets):
            planner.commit_tensor(item, target)
            name = item.storage_index.fqn
            casts.note(name, self._views[name]["dtype"], target.dtype)
        casts.warn(self._contents.url, stacklevel=2)
        for item, value in zip(values, built):
            torch.save(value, file := io.BytesIO())  # A planner takes a value in no other form.
            file.seek(0)
            planner.load_bytes(item, file)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _reads(self, item: Any, target: torch.Tensor) -> list[Read]:
        if not target.numel():
            return []
        view = self._views[item.storage_index.fqn]
        store, dtype = (
            self._reader.manifest.stores[view["store"]],
            dense_dtype(constant(view["dtype"])),
        )
        wanted = Box(item.storage_offsets, item.lengths)
        return list(
            boxes.box_reads(store, boxes.boxes_of(store, view, dtype), dtype, wanted, target)
        )


def _describe(view: View | None) -> Any:
    """To torch, each tensor is one chunk: `box_reads` finds the shards behind a request."""
    if view is None:
        return BytesStorageMetadata()
    size = torch.Size(view["shape"])
    whole = ChunkStorageMetadata(torch.Size([0] * len(size)), size)
    return TensorStorageMetadata(
        TensorProperties(constant(view["dtype"], torch.dtype)), size, [whole]
    )
