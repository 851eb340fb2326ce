"""Read the files of other programs into memory, or into a new archive."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from archiver import api
from archiver.errors import (
    UsageError,
)
from archiver.foreign import exporting
from archiver.foreign.opening import SHARD, Dumps, File, Opener, name_of, url_of
from archiver.foreign.text.options import TextOptions
from archiver.pickler import Pickler
from archiver.pickling.load.trust import Trusted
from archiver.storage import (
    PathOrFile,
    StorageOptions,
    is_file_object,
    locate,
    options_by_path,
)
from archiver.storage.base import shown_url


def read(path: Any, trusted: Trusted, options: TextOptions, storage_options: StorageOptions) -> Any:
    with ExitStack() as cleanup:
        as_numpy = importlib.util.find_spec("torch") is None
        opener = Opener(trusted, options, cleanup, lazy=False, as_numpy=as_numpy)
        obj = opener.open(_located(path, storage_options))
        opener.check_text_columns()
        return obj


def import_files(
    paths: Sequence[PathOrFile],
    target: PathOrFile,
    *,
    trusted: Trusted,
    options: TextOptions,
    as_numpy: bool,
    source_options: StorageOptions = None,
    metadata: Mapping[str, Any] | None = None,
    **dump_options: Any,
) -> None:
    """One file becomes the object, and several become a dict. A model's shards count as one."""
    if isinstance(target, str) and target.lower().endswith(exporting.OTHER_SUFFIXES):
        raise UsageError(
            f"{shown_url(target)}: the last argument names the new archive, such as data.zip. "
            "To convert to this format, import first, and then use `archiver export`."
        )
    groups: dict[str | int, list[File]] = {}
    files = map(_located, paths, options_by_path([*map(str, paths)], source_options))
    for number, file in enumerate(files):
        shard = SHARD.fullmatch(name_of(file))
        groups.setdefault(shard[1] if shard else number, []).append(file)
    with ExitStack() as cleanup:
        opener = Opener(trusted, options, cleanup, lazy=True, as_numpy=as_numpy)
        first, *others = groups.values()
        obj = opener.open_entries([first, *others]) if others else opener.open_group(first)
        opener.check_text_columns()
        opener.add_metadata(metadata or {}, url_of(first[0]))
        if type(obj) is not Dumps:
            api.dump(obj, target, metadata=opener.metadata, **dump_options)
            return
        with Pickler(target, metadata=opener.metadata, **dump_options) as pickler:
            for each in obj:
                pickler.dump(each)


def _located(path: Any, options: StorageOptions) -> File:
    return path if is_file_object(path) else locate(path, options)
