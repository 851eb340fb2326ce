"""Check a caller's metadata, and take a copy of it as plain JSON values."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from archiver import limits
from archiver.errors import UsageError
from archiver.pickling.save.places import key_label


def checked_metadata(metadata: Any) -> dict[str, Any]:
    if metadata is not None and not isinstance(metadata, Mapping):
        raise UsageError(f"metadata= must be a dict, not {type(metadata).__name__}.")
    return _plain(metadata or {}, "metadata", 0)


def _plain(value: Any, place: str, depth: int) -> Any:
    limits.METADATA_DEPTH.check(depth, "metadata", UsageError)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return [_plain(item, f"{place}[{i}]", depth + 1) for i, item in enumerate(value)]
    if isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, str):
                raise UsageError(f"{place} has the key {key!r}, but JSON keys are text. Use str().")
        return {key: _plain(item, place + key_label(key), depth + 1) for key, item in value.items()}
    # NumPy scalars and 0-d tensors, such as a loss.
    if getattr(value, "ndim", None) == 0 and isinstance(item := value.item(), str | int | float):
        return item
    raise UsageError(
        f"{place} is a {type(value).__name__}, but metadata must be JSON. Convert it, or put it "
        "in the object that you dump."
    )
