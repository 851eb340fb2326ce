"""Wait for messages, check that each is in its own slot, load them, and remove them."""

from __future__ import annotations

import math
import time
import warnings
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any

from archiver.archive import Archive
from archiver.checks import UPGRADE
from archiver.container.encryption.keys import (
    DecryptWith,
)
from archiver.container.files.atomic_file import staging_root
from archiver.container.files.base import ContainerReader
from archiver.container.files.leftovers import collect_writes
from archiver.container.files.opening import open_file
from archiver.container.signing import signatures
from archiver.container.signing.keys import PublicKey
from archiver.errors import (
    ArchiveError,
    CorruptArchiveError,
    MessageTimeoutError,
    SignatureError,
    UnsupportedVersionError,
    storage_errors,
)
from archiver.federation import slots
from archiver.federation.parties import listing
from archiver.federation.slots import Slot
from archiver.pickling.load.contents import Contents
from archiver.storage.base import Location, split

_PAUSES = {False: (0.001, 1 / 8, 0.5), True: (0.02, 1 / 4, 5.0)}
"""For a disk, and for a server: the shortest pause, its share of the wait so far, the longest."""
_MOST_REMEMBERED = 10_000

SlotKeys = Mapping[Slot, Sequence[PublicKey] | None]


class Receiver:
    """Takes each message once, though a retry or a failed removal may leave it in its slot."""

    def __init__(self, decrypt_with: DecryptWith) -> None:
        self._decrypt_with = decrypt_with
        self._taken = OrderedDict[str, str]()
        """The write id of the last message, by the slot's path."""

    def take(self, keys: SlotKeys, limit: float, load: Callable[[Archive], Any]) -> list[Any]:
        """Return the value in each slot. Messages are removed once all have loaded."""
        start = time.monotonic()
        while True:
            _wait(list(keys), start, limit)
            with ExitStack() as held:
                # Every signature is checked before any message can run trusted code.
                opened = (_opened(slot, keys[slot], self._decrypt_with) for slot in keys)
                found = dict(zip(keys, (held.enter_context(closing(each)) for each in opened)))
                ids = {slot: _write_id(contents) for slot, contents in found.items()}
                repeats = [s for s in keys if self._taken.get(s.location.path) == ids[s]]
                if not repeats:
                    values = [load(Archive(contents)) for contents in found.values()]
                    break
                for slot in repeats:  # One that was altered is refused, and stays.
                    Archive(found[slot]).verify()
            for slot in repeats:
                _remove(slot, ids[slot], self._decrypt_with)
            _pause(repeats, start, limit)
        for slot, write_id in ids.items():
            self._consume(slot, write_id)
        return values

    def _consume(self, slot: Slot, write_id: str) -> None:
        """A failure only warns: raising would lose the values of the messages that are gone."""
        self._taken.pop(slot.location.path, None)
        self._taken[slot.location.path] = write_id
        if len(self._taken) > _MOST_REMEMBERED:
            self._taken.popitem(last=False)
        try:
            _remove(slot, write_id, self._decrypt_with)
        except ArchiveError as error:
            warnings.warn(
                f"a message was received, but may not have been removed. {error}", stacklevel=4
            )


def _wait(awaited: Sequence[Slot], start: float, limit: float) -> None:
    """Return once every slot is filled. The last look is taken when the time is up."""
    while awaited := [slot for slot in awaited if not slot.is_filled()]:
        _pause(awaited, start, limit)


def _pause(awaited: Sequence[Slot], start: float, limit: float) -> None:
    """Sleep until the next look, or raise if the time is up."""
    first, waited = awaited[0], time.monotonic() - start
    if waited >= limit:
        raise MessageTimeoutError(
            f"{first.root.url}: after {limit:g} s, {first.recipient!r} has no message with "
            f"{first.subject} from {listing(slot.sender for slot in awaited)}. Nothing was "
            "consumed. Check that the senders are running and use the same job_id, name and tag, "
            "or wait again."
        )
    shortest, share, longest = _PAUSES[first.root.storage.remote]
    time.sleep(min(max(shortest, waited * share), longest, limit - waited))


def _opened(slot: Slot, keys: Sequence[PublicKey] | None, decrypt_with: DecryptWith) -> Contents:
    """Open a message, having checked its signature and its envelope. Its stream is not yet read."""
    location = slot.location
    refusal = SignatureError if keys else CorruptArchiveError
    with storage_errors(location.url, "read the message"), signatures.demanded(keys):
        found = open_file(location.storage.open(location.path), location.url, location)
    if not isinstance(found, ContainerReader):
        found.file.close()
        raise refusal(
            f"{location.url}: this file is not a message. Remove it, and have it sent again."
        )
    found.location = None  # The file is about to go, so no value may count on reading it later.
    contents = Contents(found, None, keys, decrypt_with)
    if contents.is_locked:
        contents.close()
        contents.check_unlocked()
    if misfits := slot.misfits(contents.metadata):
        contents.close()
        version = contents.metadata.get("federation")
        if type(version) is int and version > slots.VERSION:
            raise UnsupportedVersionError(
                f"{location.url}: the message has a newer layout. {UPGRADE}"
            )
        raise refusal(
            f"{location.url}: this message was not sent to this slot. These fields differ: "
            f"{', '.join(misfits)}. `archiver info` shows where it belongs. Remove it, and find "
            "out who moved it."
        )
    return contents


def _write_id(message: Contents) -> str:
    assert message.manifest is not None
    return message.manifest.write_id


def _remove(slot: Slot, write_id: str, decrypt_with: DecryptWith) -> None:
    """Once the slot is free its sender may fill it again, and that message must stay."""

    def is_current() -> bool:
        if not slot.is_filled():
            return False
        with closing(_opened(slot, None, decrypt_with)) as message:
            return _write_id(message) == write_id

    location = slot.location
    with storage_errors(location.url, "remove the message"):
        location.storage.delete_current(location.path, is_current)


def clear(inbox: Location, job_id: str) -> None:
    """Remove a job's messages, and what killed senders left. Other files stay."""
    storage, job = inbox.storage, slots.job_folder(job_id)
    with storage_errors(inbox.url, "remove the messages"):
        for sender in _folders(inbox):
            if split(sender.path)[1].startswith(slots.SENDER_PREFIX):
                for folder in _folders(sender):
                    if folder.path == sender.child(job):
                        _clear_folder(folder)
        with suppress(PermissionError):  # Uploads are listed for a whole bucket, or not at all.
            for upload in storage.abandoned_uploads(inbox.path):
                _, *rest = upload.name.removeprefix(inbox.child("")).split("/")
                if len(rest) == 2 and rest[0] == job and slots.FILE_NAME.fullmatch(rest[1]):
                    upload.abort()


def _folders(parent: Location) -> list[Location]:
    """Return the subfolders, without symbolic links."""
    entries = parent.storage.entries(parent.path)
    return [parent._replace(path=parent.child(name)) for name in entries if entries[name] is None]


def _clear_folder(folder: Location) -> None:
    storage = folder.storage
    for name, size in storage.entries(folder.path).items():
        if not (match := slots.FILE_NAME.search(name)):
            continue
        message = folder._replace(path=folder.child(match[0]))
        if size is not None and name == match[0]:
            storage.delete(message.path)
        elif size is None and (staging := staging_root(message)).path == folder.child(name):
            list(collect_writes(staging, -math.inf, dry_run=False))
            storage.remove_folder(staging.path)
    storage.remove_folder(folder.path)
