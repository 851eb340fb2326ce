"""Find the arrays under a value, each under its keys joined with dots."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from archiver.codecs.numpy.unloaded import Unloaded
from archiver.errors import UsageError, printable
from archiver.foreign.in_memory import MAX_DEPTH, cycle_error, shard_error
from archiver.pickling.parse.graph import ATOMS
from archiver.tree import labelled
from archiver.tree.arrays import array_of
from archiver.tree.distributed import distributed_of
from archiver.tree.members import Member, module_members
from archiver.tree.node import Node


def exported_members(node: Node) -> list[Member] | None:
    """Return a container's items, or what a torch module's `state_dict` has. Else None."""
    if (found := module_members(node.raw, persistent_only=True)) is not None:
        return found
    if node.is_sequence:
        return node.members(private=False)
    return node.items() if node.is_mapping else None


def dense_array(node: Node) -> Unloaded | None:
    """Like `array_of`, but a distributed tensor must be whole."""
    if tensor := distributed_of(node):
        if tensor.shard or len(tensor.pieces) != 1:
            raise shard_error(node.where)
        node = tensor.pieces[0]
    return array_of(node)


def flat_arrays(
    node: Node, path: tuple[str, ...] = (), *, scalars: bool = False
) -> Iterator[tuple[str, Node, Unloaded]]:
    node.spend(sum(map(len, path)) >> 4)
    if len(path) > MAX_DEPTH:
        raise cycle_error(printable(node.where))
    if (array := dense_array(node) or (_scalar(node) if scalars else None)) is not None:
        yield ".".join(path), node, array
    elif (members := exported_members(node)) is not None:
        for member in members:
            name = member.key if type(member.key) is str else node.key_text(member)
            yield from flat_arrays(node.child(member), (*path, name), scalars=scalars)
    else:
        raise UsageError(
            f"{node.where} is a {printable(node.type)}, and this format holds only dense arrays. "
            "Export a part that has only arrays. For a table, use .parquet, .feather or .csv."
        )


def arrays_under(node: Node) -> list[Unloaded]:
    """Return each array under a value once for each path to it. Other values are skipped."""
    found, pending = [], [node]
    while pending:
        node = pending.pop()
        if (array := array_of(node)) is not None:
            found.append(array)
        if not labelled.is_labelled(node.raw) or array is None:
            pending += [node.child(m) for m in node.members() if type(m.raw) not in ATOMS]
    return found


def _scalar(node: Node) -> Unloaded | None:
    value = node.build() if node.type in ("numpy.generic", "complex") else node.raw
    is_scalar = isinstance(value, int | float | complex | str | np.generic)
    return Unloaded.of(np.array(value)) if is_scalar else None
