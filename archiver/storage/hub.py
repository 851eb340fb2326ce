"""The back end for `hf://`, the Hugging Face Hub: fsspec's, with reads pinned to one commit.

A push moves a branch, and the Hub limits API calls. So the branch is resolved once, and files are
read at that commit, whose listings can be cached. The commit is forgotten after a listing, a write
or a missing file, so that a caller who polls sees new commits.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from archiver.storage import generic
from archiver.storage.base import Location, Source

T = TypeVar("T")

_NO_READ_AHEAD = {"cache_type": "none"}


def locate(url: str, options: Mapping[str, Any]) -> Location:
    return generic.locate(url, options, HubStorage)


class HubStorage(generic.GenericStorage):
    serves = "HfFileSystem"
    _commit: str | None = None

    def open(self, path: str) -> Source:
        if self._path.startswith("buckets/"):  # A bucket has no commits.
            return super().open(path)
        return _PinnedSource(self, self._retry(lambda: self._pinned(path)))

    def _resolved(self, path: str) -> Any:
        """Return a path's repository and revision. If they are missing, that is an error.

        The library calls them missing after any 401 too, and caches that answer.
        """
        with suppress(FileNotFoundError):
            return self._system.resolve_path(path)
        self._system.invalidate_cache()
        try:
            return self._system.resolve_path(path)
        except FileNotFoundError:
            raise self._no_such("repository or revision at", self._path) from None

    def _pinned(self, path: str) -> str:
        from huggingface_hub import HfApi

        found = self._resolved(path)
        if (commit := self._commit) is None:
            api = HfApi(endpoint=self._system.endpoint, token=self._system.token)
            about = api.repo_info(found.repo_id, repo_type=found.repo_type, revision=found.revision)
            commit = self._commit = about.sha
        prefix = "" if found.repo_type == "model" else f"{found.repo_type}s/"
        return f"{prefix}{found.repo_id}@{commit}/{found.path_in_repo}"

    def cached(self, method: str, pinned: str, **options: Any) -> Any:
        """Call the library without clearing its caches: nothing changes within a commit."""

        def call() -> Any:
            self._resolved(pinned)
            return getattr(self._system, method)(pinned, **options)

        try:
            return self._retry(call)
        except FileNotFoundError:
            self._commit = None
            raise

    def _range(self, path: str, start: int, end: int) -> bytes:
        return self._call("cat_file", path, start=start, end=end, **_NO_READ_AHEAD)

    def _attempt(self, method: str, path: str, **options: Any) -> Any:
        with self._calling():
            self._system.invalidate_cache()
            self._resolved(path)
            return getattr(self._system, method)(path, **options)

    def entries(self, folder: str) -> dict[str, int | None]:
        self._commit = None
        return super().entries(folder)

    def _is_absent(self, folder: str) -> bool:
        return True  # `_attempt` has checked that the repository exists.

    def once(self, function: Callable[..., T], *arguments: Any) -> T:
        try:
            return super().once(function, *arguments)
        finally:
            self._commit = None

    def delete_current(self, path: str, is_current: Callable[[], bool]) -> None:
        try:
            super().delete_current(path, is_current)
        finally:
            self._commit = None


class _PinnedSource(Source):
    def __init__(self, storage: HubStorage, pinned: str) -> None:
        self._storage, self._pinned = storage, pinned

    def size(self) -> int:
        found = self._storage.cached("info", self._pinned)
        if found["type"] != "file":
            raise FileNotFoundError(self._pinned)
        return found["size"]

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        if (end := offset + sum(map(len, buffers))) > offset:
            span = {"start": offset, "end": end, **_NO_READ_AHEAD}
            data = self._storage.cached("cat_file", self._pinned, **span)
            generic.scatter(data, offset, buffers, self.size)
