"""`Writer`: save an archive through `torch.distributed.checkpoint`."""

from __future__ import annotations

import dataclasses
import io
import os
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import Metadata, SavePlan, SavePlanner, StorageWriter
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from archiver.checkpoints.retention import checked_metrics
from archiver.checks import require
from archiver.codecs.torch import boxes
from archiver.codecs.torch.boxes import Box
from archiver.codecs.torch.memory import CPU, synchronize
from archiver.codecs.torch.shards import ShardedTensor
from archiver.container.encryption.envelope import audience
from archiver.container.encryption.keys import EncryptTo
from archiver.container.signing.keys import SignWith, private_key
from archiver.container.write.remote import RemoteParts
from archiver.container.write.writer import ArchiveWriter
from archiver.errors import UnpicklableError, UsageError
from archiver.names import public
from archiver.pickling.save.metadata import checked_metadata
from archiver.pickling.save.options import DumpOptions
from archiver.pickling.save.planner import plan as plan_dump
from archiver.storage import StorageOptions, locate

_MOST_CAST_BYTES = 128 << 20
"""Tensors that a planner has cast are copies, so they are written and freed at about this size."""


class _Shard(NamedTuple):
    box: Box
    dtype: torch.dtype
    written: RemoteParts


@public("archiver.checkpoints.distributed")
class Writer(StorageWriter):
    """The `storage_writer=` for `save` and `async_save` of `torch.distributed.checkpoint`.

    The ranks write one archive together. It is always a directory. torch calls the methods, and
    wraps their errors in its `CheckpointException`.

    Args:
        path: A URL, or a path on a disk that all ranks share.
        metadata: As in `archiver.dump`.
        metrics: Numbers by name, as in `Checkpoints.save`.
        compression: As in `archiver.dump`.
        sign_with: A private key that signs the archive. Only the coordinator needs it.
        encrypt_to: The public keys of the recipients. Only the coordinator needs them.
        public_metrics: With `encrypt_to`, leave the metrics readable by anyone.
        durable: As in `archiver.dump`.
        storage_options: Options for the back end of the URL.

    Raises:
        UsageError: An argument is not valid.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        metadata: Mapping[str, Any] | None = None,
        metrics: Mapping[str, Any] | None = None,
        compression: str | None = None,
        sign_with: SignWith = None,
        encrypt_to: EncryptTo = None,
        public_metrics: bool = False,
        durable: bool = True,
        storage_options: StorageOptions = None,
    ) -> None:
        self._path, self._metrics = path, checked_metrics(metrics)
        self._options = DumpOptions(
            format="directory",
            metadata=checked_metadata(metadata),
            compression=compression,
            key=private_key(sign_with),
            audience=audience(encrypt_to, None, public_metrics),
            durable=durable,
            storage_options=storage_options,
        )
        self._archive: ArchiveWriter | None = None

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        """Return whether `checkpoint_id` is a path or a URL."""
        return isinstance(checkpoint_id, str | os.PathLike)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        """Use `checkpoint_id` as the path, if it is given."""
        self._path = checkpoint_id or self._path

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """Check that torch lets the ranks exchange messages."""
        if not kwargs.get("use_collectives", True):
            raise UsageError(
                "the ranks write one archive together, so they must exchange messages. Leave out "
                "use_collectives=False."
            )

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        """Return this rank's plan unchanged."""
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        """Begin the archive on the coordinator, and tell each rank where to write."""
        if self._archive:
            self._archive.abort()
        self._archive = archive = self._options.writer(self._path)
        archive.begin()
        # torch does not tell a writer that a save has failed.
        self._abort_if_dropped = weakref.finalize(self, archive.abort)
        remote = archive.remote().at(None)  # Each rank has its own credentials.
        return [dataclasses.replace(plan, storage_data=remote) for plan in plans]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        """Write this rank's shards."""
        results, shards, cast_bytes = [], [], 0
        for item in plan.items:
            data = planner.resolve_data(item)
            if isinstance(data, io.BytesIO):
                results.append(WriteResult(item.index, data.getbuffer().nbytes, data.getvalue()))
            elif data.layout is not torch.strided or data.is_quantized or data.is_meta:
                raise UnpicklableError(
                    f"{item.index.fqn}: only dense tensors with data can be sharded. Convert it, "
                    "or save it with archiver.dump."
                )
            else:
                shards.append((item, data.detach()))
                cast_bytes += data.nbytes * (data.dtype != item.tensor_data.properties.dtype)
            if cast_bytes >= _MOST_CAST_BYTES:
                results += self._write_shards(plan, shards)
                shards, cast_bytes = [], 0
        done: Future[list[WriteResult]] = Future()
        done.set_result([*results, *self._write_shards(plan, shards)])
        return done

    def _write_shards(
        self, plan: SavePlan, shards: list[tuple[Any, torch.Tensor]]
    ) -> list[WriteResult]:
        for device in {tensor.device for _, tensor in shards} - {CPU}:
            synchronize(device)
        location = locate(self._path, self._options.storage_options, durable=self._options.durable)
        plans, results = [boxes.plan_shard(tensor) for _, tensor in shards], []
        for (item, tensor), parts in zip(shards, plan.storage_data.at(location).write(plans)):
            box = Box(list(item.tensor_data.chunk.offsets), list(tensor.shape))
            results.append(WriteResult(item.index, tensor.nbytes, _Shard(box, tensor.dtype, parts)))
        return results

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        """Commit the archive on the coordinator, when all ranks have written their shards."""
        archive, self._archive = self._archive, None
        assert archive is not None
        self._abort_if_dropped.detach()
        written: dict[str, list[Any]] = {}
        for result in (result for of_rank in results for result in of_rank):
            written.setdefault(result.index.fqn, []).append(result.storage_data)
        with archive.aborting():
            state: dict[Any, Any] = {}
            # The planner's own map has the keys in their first order.
            known, flat = metadata.state_dict_metadata, metadata.planner_data
            flat = flat if isinstance(flat, Mapping) else {}
            paths = {
                name: list(flat.get(name, [name])) for name in (*flat, *known) if name in known
            }
            for name, path in paths.items():
                about = known[name]
                if isinstance(about, TensorStorageMetadata):
                    value = _whole_tensor(name, about, written.get(name, []), archive.url)
                else:  # These bytes come from this job's own ranks.
                    value = torch.load(io.BytesIO(written[name][0]), weights_only=False)
                _place(state, path, value)
            with plan_dump(state, archive.url, self._options.metadata) as snapshot:
                snapshot.write(archive, metrics=self._metrics, distributed_keys=paths)


def _whole_tensor(name: str, about: Any, shards: list[_Shard], url: str) -> Any:
    """A planner may have cast the shards, and then `about` still has the dtype from before."""
    shape, dtype = list(about.size), shards[0].dtype if shards else about.properties.dtype
    if not about.size.numel():
        return torch.empty(shape, dtype=dtype, device=CPU)
    shards = [shard for shard in shards if shard.written.chunks]
    try:
        require(all(shard.dtype is dtype for shard in shards), "they differ in dtype")
        tensor = ShardedTensor(shape, dtype, (shard.box for shard in shards))
        for shard in shards:
            tensor.add(shard.box, shard.written)
        return tensor
    except ValueError as error:
        raise UnpicklableError(
            f"{url}: the ranks' shards of {name} do not make one tensor: {error}. Give "
            "what differs between ranks a key of its own."
        ) from None


def _place(node: Any, path: list[Any], value: Any) -> None:
    """Put a value at its path. As torch flattens them, dicts have str keys and lists int ones."""
    for depth, key in enumerate(path, 1):
        if isinstance(node, list):
            node += [None] * (key + 1 - len(node))
        if depth == len(path):
            node[key] = value
        elif (node[key] if isinstance(node, list) else node.get(key)) is None:
            node[key] = [] if isinstance(path[depth], int) else {}
        node = node[key]
