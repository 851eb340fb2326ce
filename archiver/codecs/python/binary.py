"""Big `bytes` and `bytearray` objects."""

from __future__ import annotations

import io

from archiver.codecs.core.loader import Incoming, Loader
from archiver.codecs.core.rules import kind_rules
from archiver.codecs.core.saver import Saver
from archiver.container.format.records import Store, View
from archiver.container.read.reader import reads_into
from archiver.container.write.plans import StorePlan, cut


def save(kind: str, data: memoryview, saver: Saver) -> int:
    """Plan a store of kind "bytes" or "bytearray", and return its persistent id."""
    store = saver.add_store(StorePlan(kind, {}, len(data), cut(data), exact=True))
    return saver.add_view({"store": store, "nbytes": len(data)})


def _open_bytes(store: Store, views: list[View], loader: Loader) -> Incoming:
    # BytesIO lets a bytes object be filled in place, and then returns it without a copy.
    buffer = io.BytesIO(bytes(store.nbytes))
    reads = reads_into(store.chunks, buffer.getbuffer())
    return Incoming(buffer, reads, finish=io.BytesIO.getvalue)


def _open_bytearray(store: Store, views: list[View], loader: Loader) -> Incoming:
    buffer = bytearray(store.nbytes)
    return Incoming(buffer, reads_into(store.chunks, memoryview(buffer)))


STORES = {"bytes": _open_bytes, "bytearray": _open_bytearray}
RULES = kind_rules(
    bytes=lambda loader, number: loader.fetched(loader.view(number), "bytes"),
    bytearray=lambda loader, number: loader.fetched(loader.view(number), "bytearray"),
)
