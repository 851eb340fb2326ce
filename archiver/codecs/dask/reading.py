"""Make the tasks of a loaded dask frame or bag. Each reads one section, and verifies it."""

from __future__ import annotations

import copy
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

from archiver.checks import malformed, require
from archiver.codecs.core.loader import Loader
from archiver.codecs.core.rules import expect
from archiver.codecs.frames.reading import Fetch
from archiver.codecs.frames.sections import Section, sections_of
from archiver.codecs.frames.writing import KIND
from archiver.container.format.records import View
from archiver.container.read.reader import ChunkReader, reads_into

Build = Callable[[Section, Any, ChunkReader, bool], Any]
"""`build(section, rest, reader, verify)` returns a partition."""


def read_frame(fetch: Fetch, view: View) -> list[Section]:
    """Return the store's sections, and read no rows yet. The tasks read them later."""
    return list(sections_of(fetch.frame))


class _Task:
    """A function without arguments, which dask does not hash to name its graph."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function, self._token = function, uuid.uuid4().hex

    def __call__(self) -> Any:
        return self._function()

    def __dask_tokenize__(self) -> str:
        return self._token


def _rest(section: Section, load_nested: Any, reader: ChunkReader) -> Any:
    memory = memoryview(bytearray(sum(chunk.size for chunk in section.rest)))
    reader.read(reads_into(section.rest, memory))  # It holds a stream, which is always checked.
    return load_nested(memory)


def _read(build: Build, section: Section, load_nested: Any, verify: bool, reader: Any) -> Any:
    rest = _rest(section, load_nested, reader)
    with malformed(reader.url, "a partition"):
        return build(section, rest, reader, verify)


def open_store(loader: Loader, number: Any) -> tuple[list[Section], Any]:
    """Return the section of each partition, and the summary."""
    view = loader.view(number)
    require(view.get("library") == "dask", "not the store of a dask collection")
    require(loader.load_nested, "it is nested twice")
    *sections, last = expect(loader.fetched(view, KIND), list)
    require(sections, "it has no partition")
    return sections, _rest(last, loader.load_nested, loader.reader)


def graph_of(loader: Loader, sections: list[Section], build: Build) -> tuple[str, dict[Any, Any]]:
    """Return a name, and a graph with the key `(name, number)` for each section."""

    def task(section: Section) -> Callable[[], Any]:
        read = partial(_read, build, section, loader.load_nested, loader.verify)
        reader = loader.detached([*section.cells.chunks, *section.rest])
        if reader is None:  # A caller's file or bytes may be gone when the result is computed.
            return partial(copy.copy, read(loader.reader))  # A task may change what it is given.
        return partial(read, reader)

    name = f"archiver-read-{uuid.uuid4().hex}"
    return name, {(name, n): (_Task(task(section)),) for n, section in enumerate(sections)}


def whole(section: Section, rest: Any, reader: ChunkReader, verify: bool) -> Any:
    """Build a partition that is all in its section's rest."""
    return rest
