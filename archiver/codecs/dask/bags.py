"""The codec for dask's Bag. It saves the computed items, not the graph."""

from __future__ import annotations

from typing import Any

import dask.bag as db

from archiver import kinds
from archiver.codecs.core import handles
from archiver.codecs.core.loader import Loader
from archiver.codecs.core.rules import kind_rules
from archiver.codecs.core.saver import Saver
from archiver.codecs.dask import reading
from archiver.codecs.dask.partitions import Source, unless_nested


@unless_nested
def _reduce(bag: Any, saver: Saver) -> Any:
    if type(bag) is not db.Bag:
        return handles.keep_reference(bag, saver, handles.PLAN, "Dump `.compute()`.")
    # A partition may be an iterator, which can be neither saved nor sent by a worker.
    return kinds.dask_bag, (Source(bag.map_partitions(list), {}, saver).save(saver),)


def _build(loader: Loader, number: Any) -> Any:
    sections, _ = reading.open_store(loader, number)
    name, graph = reading.graph_of(loader, sections, reading.whole)
    return db.Bag(graph, name, len(graph))


REDUCERS = {db.Bag: _reduce}
RULES = kind_rules(dask_bag=_build)
