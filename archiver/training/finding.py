"""Find the tables of an archive that `select` means."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from archiver.checks import malformed
from archiver.codecs.frames.writing import KIND
from archiver.errors import UsageError
from archiver.pickling.load.contents import Contents
from archiver.pickling.parse.graph import persistent_id
from archiver.pickling.save.places import key_label
from archiver.tree import containers as selection
from archiver.tree import scanning

_MOST_KEYS_SHOWN = 8


class Found(NamedTuple):
    store: int
    where: str
    """The archive and the place in it, for messages."""


def find_tables(contents: Contents, select: Any) -> list[Found]:
    """Return the selected table, or those in the selected dicts, lists and tuples, in order.

    With nothing selected, that goes through every dump. There is at least one table.
    """
    _, node, where = scanning.selected(contents, select)
    if select is not None and (store := _frame_number(contents, node)) is not None:
        return [Found(store, where)]
    starts = [(node, selection.as_path(select), "")]
    if select is None:
        later = enumerate(islice(contents.graphs(), 1, None), 1)
        starts += [(each, (), f"dump {number}: ") for number, (each, _) in later]
    found: dict[int, Found] = {}
    with malformed(contents.url, "a table's view"):
        for start, first_keys, dump in starts:
            for store, keys in _walk(contents, start, first_keys):
                labels = (key_label(key) if selection.is_text(key) else "[...]" for key in keys)
                place = f"{contents.url}: {dump}{''.join(labels) or 'the object'}"
                found.setdefault(store, Found(store, place))
    if not found:
        raise UsageError(
            f"{where} is no table of pandas, Arrow or polars, nor a dict or list that has one. "
            "Select one, or dump the rows as one first."
        )
    return list(found.values())


def _frame_number(contents: Contents, node: Any) -> int | None:
    number, store = scanning.store_of(contents, node)
    return number if store is not None and store.kind == KIND else None


def _walk(
    contents: Contents, start: Any, keys: tuple[Any, ...]
) -> Iterator[tuple[int, tuple[Any, ...]]]:
    views = contents.require_reader("be scanned").manifest.content.views
    waiting, seen = [(start, keys)], set()
    while waiting:
        node, keys = waiting.pop()
        if (store := _frame_number(contents, node)) is not None:
            # A series or an array that lies beside the tables is not one of them.
            if node is start or len(views[persistent_id(node)]["shape"]) == 2:
                yield store, keys
        elif id(node) not in seen:
            children = list(selection.entries_of(node) or enumerate(selection.items_of(node) or ()))
            if children:
                seen.add(id(node))
            waiting += [(child, (*keys, key)[:_MOST_KEYS_SHOWN]) for key, child in children[::-1]]
