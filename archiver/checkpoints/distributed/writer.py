"""The `StorageWriter`."""

from __future__ import annotations

import dataclasses
import io
import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import Metadata, SavePlan, SavePlanner, StorageWriter
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from archiver import kinds
from archiver.checkpoints.retention import checked_metrics
from archiver.codecs.core.saver import Saver
from archiver.codecs.torch import boxes
from archiver.codecs.torch.boxes import Box
from archiver.codecs.torch.memory import CPU, synchronize
from archiver.codecs.torch.values import NAMES
from archiver.container.format import compression as zstd
from archiver.container.format.records import Chunk, Store
from archiver.container.signing.keys import SignWith, private_key
from archiver.container.write import writer as container
from archiver.container.write.remote import write_parts
from archiver.errors import UnpicklableError, UsageError
from archiver.names import public
from archiver.pickling.save.metadata import checked_metadata
from archiver.pickling.save.planner import Planner
from archiver.storage import StorageOptions, locate

KEYS = "distributed_keys"
"""In the manifest: for each of torch's flat names, the keys that lead to its value."""


class _Shard(NamedTuple):
    box: Box
    chunks: Sequence[Chunk]
    parts: dict[str, int]


class _Written:
    """Stands in the state for a tensor that the ranks have already written."""

    def __init__(self, kind: Any, persistent_id: int) -> None:
        self._reduced = kind, (persistent_id,)

    def __reduce__(self) -> Any:
        return self._reduced


@public("archiver.checkpoints.distributed")
class Writer(StorageWriter):
    """Pass as `storage_writer=` to `save` or `async_save`. Every rank must reach `path`.

    `metrics` are for the policies of `Checkpoints`. The other options are those of `dump`. Only
    the coordinator needs `sign_with`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        metadata: Mapping[str, Any] | None = None,
        metrics: Mapping[str, Any] | None = None,
        compression: str | None = None,
        sign_with: SignWith = None,
        durable: bool = True,
        storage_options: StorageOptions = None,
    ) -> None:
        self._path, self._level = path, zstd.parse_level(compression)
        self._metadata, self._metrics = checked_metadata(metadata), checked_metrics(metrics)
        self._options = container.WriteOptions(
            "directory", compression, durable, False, storage_options, private_key(sign_with)
        )
        self._archive: container.ArchiveWriter | None = None

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return isinstance(checkpoint_id, str | os.PathLike)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self._path = checkpoint_id or self._path

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise UsageError("one manifest commits all ranks, so use_collectives must stay True.")

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        if self._archive:
            self._archive.abort()
        self._archive = archive = self._options.open(self._path)
        archive.begin()
        # torch does not tell a writer that a save has failed.
        self._abort_if_dropped = weakref.finalize(self, _abort, archive, os.getpid())
        shared = archive.write_id, archive.algorithm
        return [dataclasses.replace(plan, storage_data=shared) for plan in plans]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        results, shards = [], []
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
        for device in {tensor.device for _, tensor in shards} - {CPU}:
            synchronize(device)
        location = locate(self._path, self._options.storage_options, durable=self._options.durable)
        plans = [boxes.plan_shard(tensor) for _, tensor in shards]
        write_id, algorithm = plan.storage_data
        stores, parts = write_parts(location, write_id, algorithm, plans, self._level)
        for (item, tensor), store in zip(shards, stores):
            box = Box(list(item.tensor_data.chunk.offsets), list(tensor.shape))
            shard = _Shard(
                box, store.chunks, {chunk.part: parts[chunk.part] for chunk in store.chunks}
            )
            results.append(WriteResult(item.index, store.nbytes, shard))
        done: Future[list[WriteResult]] = Future()
        done.set_result(results)
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        archive, self._archive = self._archive, None
        assert archive is not None
        self._abort_if_dropped.detach()
        written: dict[str, list[Any]] = {}
        for result in (result for of_rank in results for result in of_rank):
            written.setdefault(result.index.fqn, []).append(result.storage_data)
        recorder = Planner(self._metadata)
        recorder.saver.url = archive.url
        with archive.aborting(), recorder.saver.cleanup:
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
                    value = _adopt(name, about, written.get(name, []), archive, recorder.saver)
                else:  # These bytes come from this job's own ranks.
                    value = torch.load(io.BytesIO(written[name][0]), weights_only=False)
                _place(state, path, value)
            plans = recorder.walk(state)
            content = {**recorder.content(), "metrics": self._metrics, KEYS: paths}
            archive.commit(plans, recorder.stream(), content)


def _abort(archive: container.ArchiveWriter, process: int) -> None:
    if os.getpid() == process:
        archive.abort()


def _adopt(
    name: str, about: Any, shards: list[_Shard], archive: container.ArchiveWriter, saver: Saver
) -> Any:
    shape, dtype = list(about.size), about.properties.dtype
    if not about.size.numel():
        return torch.empty(shape, dtype=dtype, device=CPU)
    shards = sorted((shard for shard in shards if shard.chunks), key=lambda shard: shard.box)
    view = {"dtype": NAMES[dtype], "shape": shape, "itemsize": dtype.itemsize}
    chunks, laid = [c for shard in shards for c in shard.chunks], [shard.box for shard in shards]
    kind, store = kinds.torch_boxes, Store(boxes.KIND, {"boxes": laid}, chunks)
    try:
        boxes.boxes_of(store, view, dtype)
    except ValueError as error:
        raise UnpicklableError(
            f"{archive.url}: the ranks' shards of {name} do not make one tensor: {error}. Give "
            "what differs between ranks a key of its own."
        ) from None
    if boxes.is_row_major(laid, shape):
        strides = torch.empty(shape, device="meta").stride()
        view.update(offset=0, strides=[stride * dtype.itemsize for stride in strides])
        kind, store = kinds.torch_tensor, Store("torch", {}, chunks)
    archive.adopt([store], {part: size for shard in shards for part, size in shard.parts.items()})
    return _Written(kind, saver.add_view({**view, "store": saver.add_written_store()}))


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
