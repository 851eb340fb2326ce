"""Write one value into several slots: it is pickled and hashed once, and signed for each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from archiver.container.encryption.envelope import ArchiveKey, Audience, opened
from archiver.container.files.base import ContainerWriter
from archiver.container.files.zip_writer import ZipFileWriter
from archiver.container.format import manifest
from archiver.container.signing.keys import PrivateKey
from archiver.container.write.writer import new_manifest
from archiver.errors import ArchiveError, ConflictError, GaveUpError, PathInUseError, storage_errors
from archiver.federation.parties import listing
from archiver.federation.slots import Slot
from archiver.pickling.save import planner
from archiver.pickling.save.options import DumpOptions
from archiver.runtime.threads import run_all
from archiver.storage.base import Buffer, Job, Sink


def send(value: Any, slots: Mapping[Slot, Audience | None], key: PrivateKey | None) -> None:
    """Send a value. `slots` has the recipients' keys: for every slot, or for none."""
    # A message is never a base, so its key must not evict another from `envelope.own_keys`.
    keys: list[ArchiveKey] = []
    slots = {slot: to and to._replace(on_key=keys.append) for slot, to in slots.items()}
    first = next(iter(slots))
    options = DumpOptions(metadata=first.envelope, key=key, audience=slots[first])
    planner.dump(value, _Zips(slots, key, keys), options)


def _unread(slot: Slot) -> ConflictError:
    return ConflictError(
        f"{slot.location.url}: {slot.recipient!r} has not yet read the last message with "
        f"{slot.subject}. Use a new tag, or wait until it has been read."
    )


def _zip_for(slot: Slot) -> ZipFileWriter:
    try:
        with storage_errors(slot.location.url, "send the message"):
            return ZipFileWriter(slot.location, create_only=True)
    except ConflictError:
        if slot.is_empty_file():
            raise PathInUseError(
                f"{slot.location.url}: an empty file is in this message's place. A sender was "
                "killed, or is finishing right now. If the file stays empty, remove it and send "
                "again."
            ) from None
        raise _unread(slot) from None


class _Zips(ContainerWriter):
    """A new zip for each slot, all with the same parts. None is begun if one slot is taken."""

    concurrent = False

    def __init__(
        self,
        slots: Mapping[Slot, Audience | None],
        key: PrivateKey | None,
        archive_keys: Sequence[ArchiveKey],
    ) -> None:
        self._archive_keys = archive_keys
        self._slots, self._audiences, self._key = list(slots), slots, key
        self._zips = [_zip_for(slot) for slot in slots]
        first = self._zips[0]
        self.url, self.write_id, self.threads = first.url, first.write_id, first.threads

    def begin(self) -> None:
        for each in self._zips:
            with storage_errors(each.url, "send the message"):
                each.begin()

    def create(self, name: str, size: int | None) -> Sink:
        return _Sinks([each.create(name, size) for each in self._zips])

    def prepare(self, buffers: list[Buffer]) -> Sequence[Buffer]:
        return self._zips[0].prepare(buffers)

    def preallocate(self, size: int) -> None:
        for each in self._zips:
            each.preallocate(size)

    def commit(self, first: bytes, parts: dict[str, int]) -> None:
        """`first` is the first slot's manifest. If one delivery fails, the others still happen."""
        failures: dict[int, ArchiveError] = {}
        decoded = manifest.decode(first, self.url) if len(self._slots) > 1 else None
        if decoded and decoded.is_locked:
            decoded = opened(decoded, self._archive_keys, self.url)

        def deliver(number: int) -> None:
            slot, target = self._slots[number], self._zips[number]
            data = self._addressed(decoded, slot) if decoded and number else first
            try:
                with storage_errors(target.url, "send the message"):
                    target.commit(data, parts)
            except ArchiveError as error:
                if isinstance(error, GaveUpError):
                    error.args = (f"{error} It may still have reached {slot.recipient!r}.",)
                failures[number] = _unread(slot) if isinstance(error, ConflictError) else error

        run_all((partial(deliver, number) for number in range(len(self._slots))), self.threads)
        if failures:
            failure = failures[min(failures)]
            if served := [s.recipient for n, s in enumerate(self._slots) if n not in failures]:
                failure.args = (f"{failure} The message did reach {listing(served)}.",)
            raise failure

    def _addressed(self, old: manifest.Manifest, slot: Slot) -> bytes:
        addressed = replace(old.content, metadata=slot.envelope)
        layout = old.write_id, old.parts, old.stream, old.stores
        return new_manifest(addressed, old.codec, *layout, self._key, self._audiences[slot])

    def abort(self) -> None:
        for each in self._zips:
            with suppress(OSError, ArchiveError):
                each.abort()


class _Sinks(Sink):
    def __init__(self, sinks: list[Sink]) -> None:
        self._sinks = sinks

    def append(self, buffers: Sequence[Buffer]) -> Job | None:
        jobs = [job for sink in self._sinks if (job := sink.append(buffers))]
        return (lambda: [job() for job in jobs]) if jobs else None

    def finish(self) -> None:
        for sink in self._sinks:
            sink.finish()

    def abort(self) -> None:
        for sink in self._sinks:
            sink.abort()
