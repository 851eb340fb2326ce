"""Compute the dask frames and bags of one dump in one graph, and write their partitions.

One graph matters for more than speed. Partitions that were computed one by one would each repeat a
shuffle or a random draw, and might then lose rows or have them twice.
"""

from __future__ import annotations

import hashlib
import io
import json
import uuid
import zipfile
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import Any

import dask.base
import dask.local
import pyarrow as pa

from archiver.codecs.core import handles
from archiver.codecs.core.registry import Reducer
from archiver.codecs.core.saver import Saver
from archiver.codecs.dask import threaded
from archiver.codecs.dask.computing import client_of, failures, run_on_cluster
from archiver.codecs.frames.sections import SectionWriter, Written
from archiver.codecs.frames.tiling import Rows
from archiver.codecs.frames.writing import KIND, measurers_of
from archiver.container.format.records import Chunk, View
from archiver.container.write.unordered import UnorderedPlan, UnorderedWriter


class Source:
    """One collection to compute.

    Each partition becomes a section of a frame store, which has rows and a "rest": a nested archive
    of whatever is not rows. This base class puts the whole partition in the rest.
    """

    def __init__(self, collection: Any, view: View, saver: Saver) -> None:
        self.collection, self.view = collection, view
        self.label = f"the dask {type(collection).__name__}"
        self._url, self._dump_nested = saver.url, saver.dump_nested
        self._meta: dict[str, Any] = {}
        self._sections = SectionWriter()
        self._written: dict[int, Written] = {}
        self._digests: dict[int, bytes] = {}
        self._names: set[str] = set()

    def graph(self) -> tuple[Any, list[Any]]:
        """Return the optimized graph, and the key of each partition."""
        keys = self.collection.__dask_keys__()
        return self.collection.__dask_optimize__(self.collection.__dask_graph__(), keys), keys

    def split(self, number: int, value: Any) -> tuple[Rows | None, Any]:
        """Return a partition's rows for the store, and its rest."""
        return None, value

    def summary(self) -> Any:
        """Return the rest of the last section, which has no rows. A load reads it at once."""
        return None

    def schema(self) -> tuple[pa.Schema, dict[str, Any]]:
        """Return the store's schema, and its optional metadata."""
        return pa.schema([]), {}

    def save(self, saver: Saver) -> int:
        """Plan the store, and return a persistent id for it."""
        sources = saver.collector(_Sources)
        sources.waiting.append(self)
        plan = UnorderedPlan(KIND, self._meta, partial(self._complete, sources))
        self.view["library"], self.view["store"] = "dask", saver.add_store(plan)
        return saver.add_view(self.view)

    def write(self, writer: UnorderedWriter, number: int, value: Any) -> None:
        self._write(writer, number, *self.split(number, value))

    def _write(self, writer: UnorderedWriter, number: int, rows: Rows | None, rest: Any) -> None:
        data, names, _ = self._dump_nested(rest, f"{self._url}: in a partition of {self.label}")
        self._names.update(names)
        self._digests[number] = _digest(data)
        measurers = measurers_of(*self.schema()) if rows else []
        self._written[number] = self._sections.write(writer, rows, data, measurers)

    def _complete(self, sources: _Sources, writer: UnorderedWriter) -> Sequence[Chunk]:
        sources.compute(writer)
        self.view["partitions"] = count = len(self._written)
        self._write(writer, count, None, self.summary())
        writer.flush()
        numbers, (schema, extra) = range(count + 1), self.schema()
        meta, chunks = self._sections.join([self._written[n] for n in numbers], schema)
        self._meta.update(meta | extra, nested=True)
        if "shape" in self.view:
            rows = sum(partition["rows"] for partition in meta["partitions"])
            self.view["shape"] = [rows, *self.view["shape"][1:]]
        if self._names:
            self.view["names"] = sorted(self._names)
        self.view["rests"] = hashlib.sha256(b"".join(self._digests[n] for n in numbers)).hexdigest()
        return chunks


def _digest(nested: bytes) -> bytes:
    """Hash what a nested archive holds. Its bytes would differ, as they include the time."""
    with zipfile.ZipFile(io.BytesIO(nested)) as archive:
        content = json.loads(archive.read("manifest.json"))["content"]
    held = json.dumps([content["stream"], content["stores"], content["views"]])
    return hashlib.sha256(held.encode()).digest()


class _Sources:
    def __init__(self) -> None:
        self.waiting: list[Source] = []

    def plan(self, saver: Saver) -> None:
        """Each source has planned its own store."""

    def compute(self, writer: UnorderedWriter) -> None:
        """Write the partitions of all sources, if that has not been done."""
        sources, self.waiting = self.waiting, []
        if sources:
            with failures(writer.url, [each.label for each in sources], "dask collections"):
                _compute(sources, writer)


def _compute(sources: list[Source], writer: UnorderedWriter) -> None:
    graph: dict[Any, Any] = {}
    writes: dict[Any, list[Any]] = {}
    """For the key of a partition, a function for each source that has it."""
    for source in sources:
        tasks, keys = source.graph()
        graph.update(tasks)
        for number, key in enumerate(keys):
            writes.setdefault(key, []).append(partial(source.write, writer, number))

    def write(key: Any, value: Any) -> None:
        for function in writes[key]:
            function(value)

    get = dask.base.get_scheduler()
    if (client := client_of(get)) is not None:
        keys = list(writes)
        with closing(run_on_cluster(client, graph, keys)) as done:
            for number, value in done:
                write(keys[number], value)
        return
    name = f"archiver-write-{uuid.uuid4().hex}"
    last = {(name, number): (partial(write, key), key) for number, key in enumerate(writes)}
    (get if get is dask.local.get_sync else threaded.get)(graph | last, list(last))


def unless_nested(reduce: Reducer) -> Reducer:
    """Keep a reference inside a nested archive, which cannot hold further nested archives."""

    def reducer(collection: Any, saver: Saver) -> Any:
        if not saver.is_nested:
            return reduce(collection, saver)
        remedy = "Inside a Table or another dask collection, use `.compute()`."
        return handles.keep_reference(collection, saver, handles.PLAN, remedy)

    return reducer
