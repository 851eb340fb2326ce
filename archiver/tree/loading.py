"""Load a dump, or the part of it that `select` names."""

from __future__ import annotations

from contextlib import closing, nullcontext
from typing import Any

from archiver.pickling.load.contents import Contents
from archiver.pickling.load.loading import Building, Loading
from archiver.pickling.load.options import LoadOptions
from archiver.runtime.gc_pause import gc_paused
from archiver.tree.node import Node, naming_damage
from archiver.tree.selection import select


def load_next(loading: Loading, *, last: bool = False) -> Any:
    """Parse and load the next dump. `last` promises that no other will be asked for."""
    contents, keys = loading.contents, loading.options.select

    def choose(root: Any) -> Any:
        return select(Node(root, contents), keys, loading.building.build).raw

    with naming_damage(contents):
        return loading.load(last=last, choose=None if keys is None else choose)


def load_first(contents: Contents, options: LoadOptions) -> Any:
    """Parse and load the first dump. The parsed lists and dicts become those of the result."""
    loading = Loading(contents, options)
    # One pause covers all the steps, and ends only when their records have been freed.
    with gc_paused() if contents.manifest else nullcontext():
        with closing(loading):
            obj = load_next(loading, last=True)
        del loading
    return obj


def load_part(root: Node, options: LoadOptions) -> Any:
    """Load what `options.select` names from a dump that is already parsed, and stays unchanged."""
    root.contents.check_open()
    building = Building(root.contents, options)
    building.order.add(root.raw)
    with naming_damage(root.contents):
        return building.build(select(root, options.select, building.build).raw)
