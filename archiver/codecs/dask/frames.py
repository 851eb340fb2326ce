"""The codec for dask's DataFrame, Series, Index and Scalar. It saves results, not graphs."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import dask.dataframe as dd
import pandas as pd
import pyarrow as pa
from dask.dataframe.dask_expr import new_collection
from dask.dataframe.dask_expr._collection import Scalar

from archiver import kinds
from archiver.checks import require
from archiver.codecs.core import handles
from archiver.codecs.core.loader import Loader
from archiver.codecs.core.rules import expect, kind_rules
from archiver.codecs.core.saver import Saver
from archiver.codecs.dask import reading
from archiver.codecs.dask.partitions import Source, unless_nested
from archiver.codecs.frames.tiling import Rows
from archiver.codecs.pandas import sections
from archiver.container.format.records import View

_PANDAS = pd.DataFrame | pd.Series | pd.Index


class _ExpressionSource(Source):
    def __init__(self, collection: Any, view: View, saver: Saver) -> None:
        # Assigning to a column of the caller's frame would replace its expression.
        super().__init__(new_collection(collection.expr), view, saver)

    def graph(self) -> tuple[Any, list[Any]]:
        self.collection = self.collection.optimize()
        return self.collection.__dask_graph__(), self.collection.__dask_keys__()


class _FrameSource(_ExpressionSource):
    def __init__(self, collection: Any, view: View, saver: Saver) -> None:
        super().__init__(collection, view, saver)
        self._splitter = sections.Splitter(collection._meta)
        self._bounds: dict[int, tuple[Any, Any] | None] = {}
        """The least and the greatest label of each partition that has rows."""
        self._has_divisions = False

    def graph(self) -> tuple[Any, list[Any]]:
        graph = super().graph()
        self._has_divisions = self.collection.known_divisions
        return graph

    def split(self, number: int, value: Any) -> tuple[Rows | None, Any]:
        parts = self._splitter.split(value)
        if self._has_divisions and len(value):
            self._bounds[number] = _bounds(value if isinstance(value, pd.Index) else value.index)
        return parts

    def summary(self) -> Any:
        """Return the divisions and the partitions that they are for, or None if they are unknown.

        They are taken from the saved rows, since dask's own may be labels of rows that a filter has
        dropped. A partition with no rows has no label to begin with, and so is left out.
        """
        numbers = sorted(self._bounds)
        bounds = [found for number in numbers if (found := self._bounds[number])]
        if not bounds or len(bounds) < len(numbers):
            return None
        if not all(before[1] < after[0] for before, after in pairwise(bounds)):
            return None
        return [*(least for least, _ in bounds), bounds[-1][1]], numbers

    def schema(self) -> tuple[pa.Schema, dict[str, Any]]:
        return self._splitter.schema()


def _bounds(index: pd.Index) -> tuple[Any, Any] | None:
    if index.nlevels == 1 and index.hasnans:
        return None
    try:
        return tuple(pd.Index([index.min(), index.max()], tupleize_cols=False).tolist())
    except TypeError:  # The labels have no order.
        return None


@unless_nested
def _reduce_frame(frame: Any, saver: Saver) -> Any:
    cls, meta = type(frame), frame._meta
    if cls not in (dd.DataFrame, dd.Series, dd.Index) or not isinstance(meta, _PANDAS):
        remedy = "Dump `.compute()`, or convert it to a dask DataFrame of pandas partitions."
        return handles.keep_reference(frame, saver, handles.PLAN, remedy)
    view: View = {
        "type": f"dask.dataframe.{cls.__name__}",
        "shape": meta.shape,
        "columns": sections.shown_columns(meta),
    }
    if meta.ndim == 1:
        view["dtype"] = str(meta.dtype)
    return kinds.dask_frame, (_FrameSource(frame, view, saver).save(saver), meta)


@unless_nested
def _reduce_scalar(scalar: Any, saver: Saver) -> Any:
    return kinds.dask_scalar, (_ExpressionSource(scalar, {}, saver).save(saver), scalar._meta)


def _collection(graph: tuple[str, dict[Any, Any]], meta: Any, divisions: Any) -> Any:
    name, tasks = graph
    divisions = tuple(divisions or [None] * (len(tasks) + 1))
    require(len(divisions) == len(tasks) + 1, "bad divisions")
    return dd.from_graph(tasks, meta, divisions, list(tasks), name)


def _build_frame(loader: Loader, number: Any, meta: Any) -> Any:
    require(isinstance(meta, _PANDAS) and not len(meta), "bad meta")
    found, summary = reading.open_store(loader, number)
    divisions = None
    if summary is not None:
        divisions, numbers = (expect(each, list) for each in expect(summary, tuple))
        require(numbers and len(set(numbers)) == len(numbers), "bad divisions")
        require(all(0 <= expect(each, int) < len(found) for each in numbers), "bad divisions")
        found = [found[each] for each in numbers]
    return _collection(reading.graph_of(loader, found, sections.read), meta, divisions)


def _build_scalar(loader: Loader, number: Any, meta: Any) -> Any:
    require(not callable(meta), "bad meta")
    found, _ = reading.open_store(loader, number)
    return expect(_collection(reading.graph_of(loader, found, reading.whole), meta, None), Scalar)


REDUCERS = {dd.DataFrame: _reduce_frame, dd.Series: _reduce_frame, Scalar: _reduce_scalar}
RULES = kind_rules(dask_frame=_build_frame, dask_scalar=_build_scalar)
