"""A store as a node of the inert graph: what a listing says of it, and how it is built."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Container
from functools import partial
from typing import Any, cast

from archiver.codecs.core.loader import Loader
from archiver.codecs.core.rules import Rule
from archiver.codecs.core.table import KINDS
from archiver.container.files.old_format import STORE_INDEX
from archiver.pickling.formats.graphlab.files import stays_inside
from archiver.pickling.formats.graphlab.indexes import OBJECTS, Store, Table
from archiver.pickling.formats.graphlab.objects import SavedModel
from archiver.pickling.parse.graph import Call, Supplied, SuppliedView
from archiver.pickling.parse.parser import Parser

CONTENTS = {"SFrame": "sframe", "SArray": "sarray", "SGraph": "graph", "Model": "model"}
"""A store's own word for each kind of persistent id."""


def node(parser: Parser, store: Store, contents: str, unloaded: Container[Store]) -> Call:
    """If the store is in `unloaded` when the node is built, its tables are not read yet."""

    def table(get: Callable[[], Table]) -> Call:
        def build(loader: Loader) -> Any:
            from archiver.pickling.formats.graphlab import streaming, tables

            make = streaming.UnloadedTable if store in unloaded else tables.load
            return make(store.files, get())

        return Call(Supplied(Rule(build), lambda: _describe_table(store, get())), ())

    if contents == "model":
        return Call(
            Supplied(Rule(lambda loader: _model(store)), partial(_describe_model, store)), ()
        )
    if contents != "graph":
        return table(lambda: store.frame if contents == "sframe" else store.array)
    graph = Call(parser.kind("graphlab_graph"), ())
    vertices, edges = table(lambda: store.graph["vertices"]), table(lambda: store.graph["edges"])
    graph.__setstate__({"vertices": vertices, "edges": edges})
    return graph


def _describe_table(store: Store, table: Table) -> SuppliedView:
    def batches(rows: int | None) -> Any:
        from archiver.pickling.formats.graphlab.streaming import UnloadedTable

        return UnloadedTable(store.files, table, rows).reader()

    files = {run.file for column in table.columns.values() for run in column.runs if run.file}
    size = sum(map(store.files.size, files))
    return cast(SuppliedView, {**table.view(), "nbytes": size, "batches": batches})


def _describe_model(store: Store) -> SuppliedView:
    size = sum(store.files.walk(store.folder).values())
    return {"type": KINDS["graphlab_model"].type_name, "nbytes": size}


def _model(store: Store) -> SavedModel:
    files, start = store.files, posixpath.join(store.folder, "")
    present = files.walk(store.folder)
    if not present:
        raise files.damaged(start + STORE_INDEX, "is missing, or its folder cannot be listed")
    for name in present:
        if not stays_inside(name):
            raise files.damaged(name, "has a path that leaves the archive")
    # A model that was written in Python is a folder of its own making, with no such index.
    is_native = start + STORE_INDEX in present or start + OBJECTS in present
    if is_native:
        store.check_model(present)
    content = {name.removeprefix(start): files.read(name) for name in sorted(present)}
    return SavedModel(store.model_name() if is_native else "", content)
