"""Write a file atomically: stage it beside its path, then move it into place in one step."""

from __future__ import annotations

from archiver.container.files.write_ids import STAGED, Claim, sweep
from archiver.storage.base import Location, Sink, split


def staging_root(location: Location) -> Location:
    """Return the hidden folder beside a file in which its next version is written."""
    folder, name = split(location.path)
    short = name.encode(errors="ignore")[:200].decode(errors="ignore")
    return location._replace(path=location._replace(path=folder).child(f".{short}.writing"))


class AtomicFile:
    """One atomic write of a file. After a crash, `archiver gc` finds the staged data."""

    def __init__(self, location: Location) -> None:
        self._location, self._root = location, staging_root(location)
        self.claim = Claim(self._root)

    def begin(self, *, create_only: bool, revision: str | None = None, sweeps: bool = True) -> Sink:
        """Return the sink whose `finish` puts the file in place."""
        storage, path = self._location
        if storage.stages:
            self.claim.take()
            storage.prepare_replace(path, self.claim.folder)
            if sweeps and not self.claim.made_root:
                self.sweep()
        staged = f"{self.claim.folder}/{STAGED}"
        return storage.replace(path, staged, create_only=create_only, revision=revision)

    def sweep(self) -> None:
        """Remove what dead writers of this file left."""
        sweep(self._root, lambda _: False)

    def sync(self) -> None:
        """Make the file's name survive a power cut, once it is in place."""
        storage, folder = self._location.storage, split(self._location.path)[0]
        for parent in set(self.claim.new_parents()) - {folder}:
            storage.sync(parent, flush=False)
        storage.sync(folder)

    def clear(self) -> None:
        """Remove the staged data, whether or not the write was committed."""
        if self._location.storage.stages:
            self.claim.discard()
            self._location.storage.remove_folder(self._root.path)
