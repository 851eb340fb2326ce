"""Find the tables of an archive that `select` means."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from archiver.checks import malformed
from archiver.codecs.frames.writing import KIND
from archiver.errors import UsageError
from archiver.pickling.load.contents import Contents
from archiver.pickling.parse.graph import ATOMS
from archiver.tree import selection
from archiver.tree.node import Node, dumps_of, first_dump
from archiver.tree.scanning import has_rows


class Found(NamedTuple):
    store: int
    where: str
    """The archive and the place in it, for messages."""


def find_tables(contents: Contents, select: Any) -> list[Found]:
    """Return the selected table, or those in the selected dicts, lists and tuples, in order.

    With nothing selected, it searches every dump. It raises if it finds no table.
    """
    contents.require_reader("be scanned")
    chosen = selection.select(first_dump(contents), select)
    found: dict[int, Found] = {}
    with malformed(contents.url, "a table's view"):
        for start in dumps_of(contents) if select is None else [chosen]:
            for node in _tables(start):
                found.setdefault(node.view["store"], Found(node.view["store"], node.where))
    if not found:
        raise UsageError(
            f"{chosen.where} is not a pandas, Arrow or polars table, nor a dict or list that holds "
            "one. Select such a table, or convert the data to one and dump it first."
        )
    return list(found.values())


def _tables(start: Node) -> Iterator[Node]:
    waiting, seen = [start], set()
    while waiting:
        node = waiting.pop()
        if (store := node.store()) is not None and store.kind == KIND:
            # A series or an array counts as a table only if it was selected. A dask bag never does.
            if has_rows(node) and (node is start or len(node.view["shape"]) == 2):
                yield node
        elif id(node.raw) not in seen:
            seen.add(id(node.raw))
            waiting += [node.child(m) for m in reversed(node.items()) if type(m.raw) not in ATOMS]
