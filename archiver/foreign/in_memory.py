"""Present an object in memory as a `Node`, so that it is exported like a value of an archive."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from archiver.codecs.core.rules import Rule
from archiver.errors import UsageError
from archiver.pickling.formats.pickle_files import PickleFile
from archiver.pickling.load.contents import Contents
from archiver.pickling.parse.graph import ATOMS, Call, Supplied, SuppliedView
from archiver.tree.node import Node

MAX_DEPTH = 100
_BYTES_PER_ITEM = 8


class _NoFile(PickleFile):
    def __init__(self, url: str) -> None:
        self.url, self.items = url, 0

    def stream_size(self) -> int:
        """Estimate the size of the object's pickle. The limit on a walk depends on it."""
        return _BYTES_PER_ITEM * self.items


def node_of(obj: Any, url: str) -> Node:
    """Messages about the node begin with `url`. A torch module is read as its `state_dict()`."""
    file, known = _NoFile(url), dict[Any, Call]()
    root = _graph(obj, url, 0, known)
    file.items = sum(len(node.pairs or node.items or ()) for node in known.values())
    return Node(root, Contents(file, None))


def cycle_error(where: str) -> UsageError:
    return UsageError(
        f"{where} contains itself, or is nested more than {MAX_DEPTH} levels deep, so it cannot be "
        "exported. Export a part of it."
    )


def shard_error(where: str) -> UsageError:
    return UsageError(
        f"{where} is a shard, and in this format it would look like a whole tensor. Gather the "
        "tensors first with full_tensor(), or export an archive that all ranks saved together "
        "with archiver.checkpoints.distributed.Writer."
    )


def _key(key: Any) -> Any:
    key = key.item() if isinstance(key, np.generic) else key
    parts = key if type(key) is tuple else (key,)
    return key if all(type(part) in ATOMS for part in parts) else str(key)


def _graph(obj: Any, url: str, depth: int, known: dict[Any, Call]) -> Any:
    """`known` has the node of each container and dense tensor so far. Tied tensors share one."""
    if type(obj) in ATOMS:
        return obj
    if id(obj) in known:
        return known[id(obj)]
    if depth > MAX_DEPTH:
        raise cycle_error(f"{url}: the object")
    torch, pandas = sys.modules.get("torch"), sys.modules.get("pandas")
    if torch and isinstance(obj, torch.Tensor):
        from archiver.codecs.torch import ranks

        if ranks.is_distributed(obj):
            if ranks.shard_of(obj) or (whole := ranks.whole_tensor(obj)) is None:
                raise shard_error(f"{url}: a {type(obj).__name__} in the object")
            obj = whole
    view: SuppliedView = {"type": type(obj).__name__}
    node = Call(Supplied(Rule(lambda loader: obj), lambda: view), ())
    if torch and type(obj) in (torch.Tensor, torch.nn.Parameter) and _is_strided(obj, torch):
        place = obj.device, obj.data_ptr(), obj.dtype, obj.shape, obj.stride()
        if (first := known.setdefault((place, obj.is_conj(), obj.is_neg()), node)) is not node:
            return first
    held = obj.state_dict() if torch and isinstance(obj, torch.nn.Module) else obj
    if isinstance(held, Mapping):
        node.pairs = [(_key(k), _graph(each, url, depth + 1, known)) for k, each in held.items()]
    elif isinstance(held, list | tuple):
        view["type"] = "list" if isinstance(held, list) else "tuple"
        node.items = [_graph(each, url, depth + 1, known) for each in held]
    elif pandas and isinstance(obj, pandas.DataFrame | pandas.Series):
        view["type"] = f"pandas.{'Series' if obj.ndim == 1 else 'DataFrame'}"
    elif hasattr(obj, "__arrow_c_stream__"):
        view["batches"] = lambda rows: _batches(obj)
    elif isinstance(obj, np.ndarray | np.generic) or (torch and isinstance(obj, torch.Tensor)):
        view["shape"] = []  # Marks it as an array, whose bytes are taken from the object itself.
        view["type"] = "numpy.generic" if isinstance(obj, np.generic) else view["type"]
    elif isinstance(obj, int | float | complex | str):  # Such as a member of an IntEnum.
        view["type"] = "numpy.generic" if type(obj) is not complex else "complex"
    if node.pairs or node.items:
        known[id(obj)] = node  # The node's rule keeps the object alive.
    return node


def _is_strided(tensor: Any, torch: Any) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def _batches(table: Any) -> Any:
    import pyarrow as pa

    return pa.RecordBatchReader.from_stream(table)
