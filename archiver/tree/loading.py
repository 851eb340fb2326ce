"""Load a dump, or the part of it that `select` names."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from archiver.errors import MissingLibraryError, UntrustedError
from archiver.pickling.load.contents import Contents
from archiver.pickling.load.loading import Building, Loading
from archiver.pickling.load.options import LoadOptions
from archiver.runtime.gc_pause import gc_paused
from archiver.tree.node import Node, naming_damage
from archiver.tree.selection import select

if TYPE_CHECKING:
    from archiver.tree.like import Match


def load_next(loading: Loading, *, last: bool = False) -> Any:
    """Parse and load the next dump. `last` promises that no other will be asked for."""
    contents, keys = loading.contents, loading.options.select
    match = _match(loading.options.like, loading.building)

    def choose(root: Any) -> Any:
        node = select(Node(root, contents), keys, loading.building.build)
        return match.choose(node) if match else node.raw

    with naming_damage(contents):
        obj = loading.load(last=last, choose=None if keys is None else choose)
    return match.finish(obj) if match else obj


def _match(like: Any, building: Building) -> Match | None:
    if like is None:
        return None
    try:
        from archiver.tree.like import Match
    except ModuleNotFoundError as error:
        raise MissingLibraryError(
            f"{building.loader.url}: like= needs JAX: {error}. Install object-archiver[jax], or "
            "use archiver.load_into for NumPy and torch."
        ) from error
    return Match(like, building)


def _withholding(load: Callable[[LoadOptions], Any], options: LoadOptions) -> Any:
    """Start again if a profile refuses a use of one of its names, so that it gets a placeholder.

    A profile judges the objects, so the graph alone does not show this.
    """
    while True:
        try:
            return load(options)
        except UntrustedError as error:
            if not options.placeholders or options.withheld.issuperset(error.names):
                raise
            options = replace(options, withheld=options.withheld.union(error.names))


def load_first(contents: Contents, options: LoadOptions) -> Any:
    """Parse and load the first dump. The parsed lists and dicts become those of the result."""
    return _withholding(partial(_load_first, contents), options)


def _load_first(contents: Contents, options: LoadOptions) -> Any:
    loading = Loading(contents, options)
    # One pause covers all the steps, and ends only when their records have been freed.
    with gc_paused() if contents.manifest else nullcontext():
        with closing(loading):
            obj = load_next(loading, last=True)
        del loading
    return obj


def load_part(root: Node, options: LoadOptions) -> Any:
    """Load what `options.select` names from a dump that is already parsed, and stays unchanged."""
    return _withholding(partial(_load_part, root), options)


def _load_part(root: Node, options: LoadOptions) -> Any:
    root.contents.check_open()
    building = Building(root.contents, options)
    building.order.add(root.raw)
    match = _match(options.like, building)
    with naming_damage(root.contents):
        node = select(root, options.select, building.build)
        return (
            match.finish(building.build(match.choose(node))) if match else building.build(node.raw)
        )
