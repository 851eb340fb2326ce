"""The directory container.

Invariant: the manifest is replaced only when every part that it names is durable, and the old
parts go only when the new manifest is. So a crash can leave unused parts, but never a manifest
with a part missing.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial, reduce
from operator import and_

from archiver import limits
from archiver.container.files import old_format
from archiver.container.files.base import ContainerReader, ContainerWriter, PartFolder
from archiver.container.files.write_ids import STAGED, Claim, remove_write, sweep
from archiver.container.format import manifest
from archiver.container.format.manifest import FILE_NAME, WRITE_ID
from archiver.errors import (
    ArchiveError,
    ConflictError,
    CorruptArchiveError,
    GaveUpError,
    PathInUseError,
    UnsupportedVersionError,
    printable,
)
from archiver.runtime.threads import run_all
from archiver.storage.base import DeniedError, Location, Source, WholeFile, replaced_error

_USUAL_MANIFEST_BYTES = 32 << 20
"""For a larger manifest, one more request checks its size before it is read into memory."""
_STAGED_VERSION = "probe.tmp"
"""Not the manifest's staging name, or a late copy of the commit's request would move this file
over the manifest. Every release knows this name, and deletes such a file with the parts."""


def read_manifest(location: Location) -> WholeFile | None:
    storage, path = location.storage, location.child(manifest.NAME)
    try:
        found = storage.read(path, _USUAL_MANIFEST_BYTES)
        if len(found.data) <= _USUAL_MANIFEST_BYTES:
            return found
        with closing(storage.open(path)) as source:
            limits.MANIFEST_BYTES.check(source.size(), location.url)
        with limits.memory_errors(location.url):
            return storage.read(path, limits.MANIFEST_BYTES.most)
    except FileNotFoundError:
        return None


class DirectoryReader(ContainerReader):
    def __init__(self, location: Location, data: bytes) -> None:
        self.location: Location = location
        self.url, self.manifest = location.url, data
        storage = location.storage
        self.threads, self.remote, self.maps = storage.threads, storage.remote, storage.maps

    @contextmanager
    def open(self, name: str) -> Iterator[Source]:
        try:
            with closing(self.location.storage.open(self.location.child(name))) as source:
                yield source
        except DeniedError:
            if self.is_replaced():
                raise replaced_error(self.url) from None
            raise DeniedError(
                f"{self.url}: the part {name} is missing, or access denied. Check the "
                "permissions, or restore the archive from a copy."
            ) from None

    def is_replaced(self) -> bool:
        try:
            current = read_manifest(self.location)
        except DeniedError:
            return True
        return current is None or current.data != self.manifest


class DirectoryWriter(PartFolder, ContainerWriter):
    def __init__(
        self, location: Location, create_only: bool, remove_old: old_format.Remover | None = None
    ) -> None:
        self.location: Location = location
        self._storage, self._create_only = location.storage, create_only
        self.claim, self._remove_old = Claim(location), remove_old
        self._known: tuple[bytes, str] | None = None
        self._committing = self._in_doubt = self._resumes = False
        self.url, self.threads = location.url, location.storage.threads
        self._entries = self._storage.entries(location.path)
        self._has_old = old_format.STREAM in self._entries and old_format.has_version(location)
        self._check_ownership()

    def _check_ownership(self) -> None:
        has_writes = any(WRITE_ID.fullmatch(name) for name in self._entries)
        if has_writes and not self._create_only and manifest.NAME not in self._entries:
            return
        current = read_manifest(self.location) if self._entries else None
        if current and manifest.is_whole(current.data):
            self._write_id_of(current)  # Refuses a newer format, whose parts we could not find.
        elif (
            self._entries
            and not has_writes
            and not self._has_old
            and not self._has_only_version_file()
        ):
            names = ", ".join(printable(name, 40) for name in sorted(self._entries)[:3])
            raise PathInUseError(
                f"{self.url}: this folder holds files that are not an archive's ({names}), so "
                "it was left as it is. Dump to a new name inside it, or to an empty folder."
            )
        if (current or self._has_old) and self._create_only:
            raise ConflictError(f"{self.url}: an archive is already there. Use another path.")

    def _has_only_version_file(self) -> bool:
        """Whether our version file is all that is left of an archive."""
        if list(self._entries) != [manifest.VERSION_NAME]:
            return False
        text = self._storage.read(self.location.child(manifest.VERSION_NAME), 20).data
        return text == manifest.FORMAT.encode()

    def _write_id_of(self, snapshot: WholeFile) -> str | None:
        """Return the write id that a manifest names, or None if it is damaged."""
        if self._known is None or self._known[0] != snapshot.data:
            if not manifest.is_whole(snapshot.data):
                return None
            try:
                self._known = snapshot.data, manifest.write_id_of(snapshot.data, self.url)
            except CorruptArchiveError:
                return None
        return self._known[1]

    def _is_in_use(self, write_id: str) -> bool:
        """True if the manifest is damaged, since its parts may be all that the user has left."""
        current = read_manifest(self.location)
        try:
            return current is not None and self._write_id_of(current) in (write_id, None)
        except UnsupportedVersionError:
            return True

    def resume_copy_of(self, source: manifest.Manifest) -> None:
        self._resumes = True

    def begin(self) -> None:
        self.claim.take()
        self.write_id = self.claim.write_id
        self._storage.prepare_replace(self.location.child(manifest.NAME), self.claim.folder)
        if self._entries:
            self._keep_access()
        if self._entries and not self._resumes:
            sweep(self.location, self._is_in_use)

    def _keep_access(self) -> None:
        """Give the new folder and its parts no more access than the old ones have."""
        storage = self._storage
        manifest_path, stream_path = map(self.location.child, (manifest.NAME, old_format.STREAM))
        self.access = storage.access(manifest_path) or storage.access(stream_path)
        if not (self.access and self._known):
            return
        old = self.location.child(self._known[1])
        # On a server each file costs a request, so there the stream stands for all parts.
        names = {manifest.STREAM_NAME, *(() if storage.remote else storage.entries(old))}
        paths = (f"{old}/{name}" for name in sorted(names) if FILE_NAME.fullmatch(name))
        if found := list(filter(None, map(storage.access, paths))):
            self.access = found[-1]._replace(
                mode=reduce(and_, (each.mode for each in found)) | 0o400
            )
        if folder := storage.access(old):
            storage.set_access(self.claim.folder, folder._replace(mode=folder.mode | 0o700))

    def commit(self, manifest_bytes: bytes, parts: dict[str, int]) -> None:
        storage, location = self._storage, self.location
        self._check_parts(parts)
        sync = partial(storage.sync, flush=False)  # The sync of the staged manifest flushes.
        if not storage.remote:
            run_all((partial(sync, location.child(name)) for name in parts), self.threads)
        for folder in (self.claim.folder, location.path, *self.claim.new_parents()):
            sync(folder)

        old = read_manifest(location)
        if self.before_commit:
            self.before_commit()
        old_write_id = self._write_id_of(old) if old else None
        self._known = manifest_bytes, self.write_id
        self._committing = True
        # Without conditional writes, the last writer wins and the loser's parts are swept.
        create_only = self._create_only or (old is None and not storage.stages)
        try:
            self._put(manifest.NAME, manifest_bytes, create_only, old.revision if old else None)
        except GaveUpError as error:
            raise GaveUpError(
                f"{error} The commit may have taken effect: the path holds the whole old "
                "archive or the whole new one."
            ) from None
        storage.sync(location.path)
        try:
            self._tidy(old_write_id)
        except (OSError, ArchiveError) as error:
            message = f"{self.url} was saved, but tidying up after it failed: {error}"
            warnings.warn(message, stacklevel=2)
        self.claim.release()

    def _check_parts(self, parts: dict[str, int]) -> None:
        found = self._storage.entries(self.claim.folder)
        for name, size in parts.items():
            if found.get(name.partition("/")[2]) != size:
                raise ConflictError(
                    f"{self.url}: the part {name} was removed or changed during the dump, so "
                    "nothing was committed. Stop whatever cleans this folder, and dump again."
                )
        for name in filter(FILE_NAME.fullmatch, found):
            if f"{self.write_id}/{name}" not in parts and name.endswith(".bin"):
                with suppress(OSError):  # It is from a worker that died, and was replaced.
                    self._storage.delete(f"{self.claim.folder}/{name}")

    def _put(self, name: str, data: bytes, create_only: bool, revision: str | None = None) -> None:
        staged = STAGED if name == manifest.NAME else _STAGED_VERSION
        path, staging = self.location.child(name), f"{self.claim.folder}/{staged}"
        sink = self._storage.replace(path, staging, create_only=create_only, revision=revision)
        try:
            sink.write_whole(data)
        except BaseException:
            self._in_doubt = sink.in_doubt
            raise

    def _tidy(self, old_write_id: str | None) -> None:
        replaces_old = self._has_old and self._remove_old is not None
        if self._has_old and self._remove_old:
            self._remove_old(self.location)
        # The version file comes after the commit: alone, it would make the folder look foreign.
        if replaces_old or manifest.VERSION_NAME not in self._entries:
            with suppress(ConflictError, FileNotFoundError):  # Another writer was here.
                self._put(manifest.VERSION_NAME, manifest.FORMAT.encode(), create_only=False)
        if old_write_id:
            remove_write(self.location, old_write_id)
        sweep(self.location, self._is_in_use)

    def abort(self) -> None:
        try:
            if self._committing and self._may_have_committed():
                self._storage.sync(self.location.path)
                sweep(self.location, self._is_in_use)
            else:
                self.claim.discard()
        finally:
            self.claim.release()

    def _may_have_committed(self) -> bool:
        """A commit that raised may still have happened, or even be on its way to the server."""
        if self._storage.stages:
            self._storage.delete(f"{self.claim.folder}/{STAGED}")  # A late rename now fails.
        elif self._in_doubt:
            return True
        current = read_manifest(self.location)
        return current is not None and self.write_id.encode() in current.data
