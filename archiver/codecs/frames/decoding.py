"""Put a cell's buffers together as an Arrow array.

Invariant: an array leaves here only after it has been validated in full.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import pyarrow as pa

from archiver.checks import require
from archiver.codecs.frames import layouts, schemas
from archiver.codecs.frames.gather import InMemory, Span
from archiver.codecs.frames.layouts import Layout, layout_of

_BUFFER_COUNTS = {
    Layout.NULL: 0,
    Layout.RUNS: 0,
    Layout.FIXED_LIST: 1,
    Layout.STRUCT: 1,
    Layout.SPARSE_UNION: 1,
    Layout.BINARY: 3,
    Layout.VIEW: 3,
    Layout.LIST_VIEW: 3,
}
_FLAT = {Layout.BITS: 4, Layout.FIXED: 4, Layout.BINARY: 5}
"""The layouts that have no children, with the count of numbers in a cell of each."""
_NO_BITMAP = (Layout.NULL, Layout.RUNS, Layout.SPARSE_UNION, Layout.DENSE_UNION)


class Node(NamedTuple):
    """One array of a cell, as the manifest describes it."""

    kind: pa.DataType
    length: int
    spans: list[Span]
    children: list[Node]
    dictionary: int | None = None
    marked: bool = False

    def walk(self) -> Iterator[Node]:
        yield self
        for child in self.children:
            yield from child.walk()


def _check_numbers(cell: Any) -> None:
    for number in cell:
        if type(number) is not int or not 0 <= number < 2**63:
            raise ValueError("a cell has an invalid position or size")


def parse(kind: pa.DataType, cell: Any) -> Node:
    _check_numbers(cell)
    position, *rest = cell
    rest.reverse()

    def parse_node(kind: pa.DataType) -> Node:
        nonlocal position
        layout = layout_of(kind)
        if layout is Layout.EXTENSION:
            storage = parse_node(kind.storage_type)
            return Node(kind, storage.length, [], [storage])
        length, spans = rest.pop(), []
        for _ in range(_BUFFER_COUNTS.get(layout, 2)):
            spans.append(Span(position, rest.pop()))
            position += spans[-1].size
        if layout is Layout.DICTIONARY:
            return Node(kind, length, spans, [], rest.pop())
        return Node(kind, length, spans, [parse_node(f.type) for f in schemas.children(kind)])

    node = parse_node(kind)
    require(not rest, "a cell does not match its type")
    return node


def build(node: Node, dictionary: Callable[[int], pa.Array]) -> pa.Array:
    """Return a cell whose bytes have arrived, or raise ValueError."""
    try:
        array = _build(node, dictionary)
        if node.dictionary is None and layout_of(node.kind) is not Layout.VIEW:
            layouts.validate(array)
    except pa.ArrowException as error:
        _refuse(error)
    return array


def build_flat(kind: pa.DataType, cell: Any, store: InMemory) -> pa.Array | None:
    """Fast path for `parse` and `build`. Return None unless the type is one of `_FLAT`."""
    if len(cell) != _FLAT.get(layout_of(kind)):
        return None
    _check_numbers(cell)
    position, length, bitmap, *sizes = cell
    buffers = [store.buffer(position, bitmap) if bitmap else None]
    position += bitmap
    for size in sizes:
        buffers.append(store.buffer(position, size))
        position += size
    try:
        array = pa.Array.from_buffers(kind, length, buffers, -1 if bitmap else 0)
        layouts.validate(array)
    except pa.ArrowException as error:
        _refuse(error)
    return array


def _refuse(error: pa.ArrowException) -> NoReturn:
    if isinstance(error, pa.ArrowMemoryError):
        raise error
    raise ValueError(f"its Arrow data is invalid ({error})") from error


def _build(node: Node, dictionary: Callable[[int], pa.Array]) -> pa.Array:
    kind, layout = node.kind, layout_of(node.kind)
    children = [_build(child, dictionary) for child in node.children]
    if layout is Layout.EXTENSION:
        return pa.ExtensionArray.from_storage(kind, children[0])
    buffers = [span.release() for span in node.spans]
    if layout in _NO_BITMAP:
        buffers.insert(0, None)
    elif not buffers[0].size:
        buffers[0] = None
    if node.dictionary is not None:
        indices = _assemble(kind.index_type, node.length, buffers)
        indices = layouts.mark_nulls(indices, codes=True) if node.marked else indices
        # This checks the indices alone. The dictionary, which many cells share, has been checked.
        values = dictionary(node.dictionary)
        return pa.DictionaryArray.from_arrays(indices, values, ordered=kind.ordered)
    if layout is Layout.VIEW:
        plain = _assemble(layouts.UNVIEWED[kind.id], node.length, buffers)
        layouts.validate(plain)
        return plain.cast(kind)
    # Arrow aborts the process on these faults, before its own validation could report them.
    if isinstance(kind, pa.MapType):
        require(not children[0].null_count + children[0].field(0).null_count, "a map's key is null")
    if layout is Layout.RUNS:
        require(
            not children[0].null_count and len(children[0]) <= len(children[1]),
            "a run-end array is invalid",
        )
    array = _assemble(kind, node.length, buffers, children)
    return layouts.mark_nulls(array) if node.marked else array


def _assemble(kind: pa.DataType, length: int, buffers: list[Any], children: Any = None) -> pa.Array:
    nulls = 0 if buffers[0] is None and layout_of(kind) is not Layout.NULL else -1
    array = pa.Array.from_buffers(kind, length, buffers, nulls, children=children or None)
    array.validate()
    return array
