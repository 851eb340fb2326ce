"""The path and the metadata of a message, as `docs/federation.md` specifies them.

Invariant: different slots have different paths, on a disk that ignores case too, and no text leads
out of its folder.
"""

from __future__ import annotations

import hashlib
import json
import re
from contextlib import closing
from typing import Any, NamedTuple

from archiver.errors import shown, storage_errors
from archiver.federation.parties import Party, texts_of
from archiver.storage.base import Location

VERSION = 1
SENDER_PREFIX = "from="
FILE_NAME = re.compile(r"message=[a-z0-9_.-]+\.zip")

_PLAIN = re.compile(r"[a-z0-9_-]{1,40}")


def _spelled(*texts: str) -> str:
    """Encode texts for a path. Only unusual texts get a hash, so the two forms never collide."""
    if all(map(_PLAIN.fullmatch, texts)):
        return ".".join(texts)
    encoded = (text.encode(errors="surrogatepass") for text in texts)
    digest = hashlib.sha256(b"".join(b"%d:%s" % (len(each), each) for each in encoded))
    hints = (re.sub(r"[^A-Za-z0-9_-]", "_", text[:24]).lower() for text in texts)
    return ".".join([*hints, digest.hexdigest()[:32]])


def inbox(root: Location, recipient: Party) -> Location:
    return root._replace(path=root.child(f"to={_spelled(*texts_of(recipient))}"))


def job_folder(job_id: str) -> str:
    return f"job={_spelled(job_id)}"


class Slot(NamedTuple):
    """The place of at most one unread message."""

    root: Location
    job_id: str
    name: str
    tag: str
    sender: Party
    recipient: Party

    @property
    def location(self) -> Location:
        sender = SENDER_PREFIX + _spelled(*texts_of(self.sender))
        rest = f"{sender}/{job_folder(self.job_id)}/message={_spelled(self.name, self.tag)}.zip"
        return self.root._replace(path=inbox(self.root, self.recipient).child(rest))

    @property
    def envelope(self) -> dict[str, Any]:
        """The message's metadata, which its signature covers."""
        return {
            "federation": VERSION,
            "job": self.job_id,
            "name": self.name,
            "tag": self.tag,
            "sender": texts_of(self.sender),
            "recipient": texts_of(self.recipient),
        }

    @property
    def subject(self) -> str:
        name, tag, job = (shown(text) for text in (self.name, self.tag, self.job_id))
        return f"name {name} and tag {tag} in job {job}"

    def misfits(self, metadata: dict[str, Any]) -> list[str]:
        """Return the fields in which a message differs from one for this slot."""
        ours = json.loads(json.dumps(self.envelope))
        return [key for key, value in ours.items() if metadata.get(key) != value]

    def is_filled(self) -> bool:
        return bool(self._size())

    def is_empty_file(self) -> bool:
        """On a disk with no hard links, a file is empty just before its commit."""
        return self._size() == 0

    def _size(self) -> int | None:
        """Return the size of the slot's file, or None if there is none."""
        storage, path = location = self.location
        with storage_errors(location.url, "look for the message"):
            try:
                with closing(storage.open(path)) as source:
                    return source.size()
            except FileNotFoundError:
                return None
