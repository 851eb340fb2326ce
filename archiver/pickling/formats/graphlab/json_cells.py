"""Lossless JSON for the values that Arrow has no type for. This encoding is part of format 2.0.

A value that JSON has no type for is written as an object with one key that starts with `$`. A dict
that could be mistaken for such an object, or whose keys are not all text, is written as `$dict`
with a list of pairs.
"""

from __future__ import annotations

import array
import datetime as dt
import json
import math
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from archiver.pickling.formats.graphlab.objects import Image

_BITS = struct.Struct(">d")


def _tagged(value: Any) -> Any:
    match value:
        case None | int() | str():
            return value
        case float():
            return value if math.isfinite(value) else {"$float": _BITS.pack(value).hex()}
        case list():
            return [*map(_tagged, value)]
        case dict() if all(type(key) is str and key[:1] != "$" for key in value):
            return {key: _tagged(item) for key, item in value.items()}
        case dict():
            return {"$dict": [[*map(_tagged, pair)] for pair in value.items()]}
        case tuple():
            return {"$tuple": [*map(_tagged, value)]}
        case bytes():
            return {"$bytes": value.hex()}
        case array.array():
            return {"$vector": [*map(_tagged, value)]}
        case dt.datetime():
            return {"$datetime": value.isoformat()}
        case Image(width, height, channels, format, data):
            return {"$image": [width, height, channels, format, data.hex()]}
    order = "F" if np.isfortran(value) else "C"
    return {"$ndarray": [value.shape, order, _tagged(value.ravel(order).tolist())]}


_UNTAG: dict[str, Callable[[Any], Any]] = {
    "$float": lambda bits: _BITS.unpack(bytes.fromhex(bits))[0],
    "$dict": dict,
    "$tuple": tuple,
    "$bytes": bytes.fromhex,
    "$vector": lambda items: array.array("d", items),
    "$datetime": dt.datetime.fromisoformat,
    "$image": lambda fields: Image(*fields[:4], bytes.fromhex(fields[4])),  # type: ignore[call-arg]
    "$ndarray": lambda parts: np.array(parts[2], np.float64).reshape(parts[0], order=parts[1]),
}


def _untagged(entries: dict[str, Any]) -> Any:
    tag = next(iter(entries), "")
    return _UNTAG[tag](entries[tag]) if tag[:1] == "$" else entries


_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode
decoded = json.JSONDecoder(object_hook=_untagged).decode


def encoded(value: Any) -> str:
    return _encode(_tagged(value))
