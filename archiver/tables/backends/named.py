"""The base class and helpers for the two backends of named tables: LMDB and shared files."""

from __future__ import annotations

import json
from abc import abstractmethod
from typing import Any

from archiver.checks import require_version
from archiver.errors import CorruptTableError, TableError, printable
from archiver.tables.backends.rows import Rows
from archiver.tables.execution.engine import Engine
from archiver.tables.filesystem import roots
from archiver.tables.filesystem.scratch import Snapshot

FORMAT = 1


def namespace_folder(root: str, namespace: str) -> str:
    return f"{root}/tables/{roots.escape(namespace, 'namespace')}"


def table_folder(root: str, name: str, namespace: str) -> str:
    return f"{namespace_folder(root, namespace)}/{roots.escape(name, 'name')}"


class NamedRows(Rows):
    """A handle to whichever table has the name now.

    A table may have a session as its owner. It is then destroyed when that session ends.
    """

    def __init__(self, engine: Engine, name: str, namespace: str) -> None:
        super().__init__(engine, name, namespace)
        self.folder = table_folder(engine.root, name, namespace)

    @abstractmethod
    def write(self, rows: Snapshot, owner: str | None, *, replace: bool) -> bool:
        """Create the table atomically. Return False if it exists and `replace` is false."""

    @abstractmethod
    def set_owner(self, owner: str) -> None: ...

    @abstractmethod
    def forget(self, session: str, *, wait: bool = True) -> None:
        """Destroy the table if `session` owns it, and remove that session's unfinished writes."""


def parse_record(data: bytes, url: str) -> dict[str, Any]:
    """Read the JSON that describes a table, and refuse a later format."""
    try:
        record = json.loads(data)
        version = record["format"]
    except (ValueError, TypeError, KeyError) as error:
        raise damaged(url, error) from error
    require_version(version, FORMAT, url, "the table's format")
    return record


def damaged(url: str, cause: object) -> TableError:
    return CorruptTableError(
        f"{url}: the table is damaged: {printable(cause)}. Restore its folder from a copy, or "
        "remove the folder and make the table again."
    )
