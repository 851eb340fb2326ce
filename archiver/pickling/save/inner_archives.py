"""Make an archive to lie in a store: of a Table's values, or of a block of a dask array."""

from __future__ import annotations

import io
from contextlib import closing
from typing import Any, NamedTuple

from archiver.errors import UnpicklableError
from archiver.pickler import dump_one
from archiver.pickling.load.contents import open_nested
from archiver.pickling.load.loading import untrusted_names


class InnerArchive(NamedTuple):
    data: bytes
    names: list[str]
    """What loading it must trust."""
    modules: list[str]


def dumps(value: Any, where: str) -> InnerArchive:
    """`where` begins a message, and says what the value is a part of."""
    file = io.BytesIO()
    try:
        dump_one(value, file)
    except UnpicklableError as error:
        raise UnpicklableError(f"{where}, {str(error).partition(': ')[2]}") from error
    with closing(open_nested("", data := file.getvalue())) as contents:
        manifest, names = contents.manifest, untrusted_names(contents)
    assert manifest is not None
    # A load goes one archive deep, so that a small file cannot unfold without end.
    if any(store.kind == "table" or store.meta.get("nested") for store in manifest.stores):
        raise UnpicklableError(
            f"{where}, there is a Table, or a dask array of objects or with a mask, and these "
            "cannot lie in one another. Collect or compute the inner one first."
        )
    return InnerArchive(data, names, list(manifest.content["packages"]))
