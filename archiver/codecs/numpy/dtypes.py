"""NumPy's dtypes and scalars."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from archiver import kinds, limits
from archiver.checks import require
from archiver.codecs.arrays.strided import Interval
from archiver.codecs.core.loader import Loader
from archiver.codecs.core.rules import expect, kind_rules
from archiver.codecs.core.saver import Saver

_CODE = re.compile(r"[<>|=]?([biufcSUVO]\d*|[lLqQiIgG]|[mM]8(\[\d*[A-Za-z]{1,2}\])?)")
USER_DEFINED = 2
NUMBERS = {code: np.dtype(code) for code in (np.dtype(char).str for char in "?bBhHiIqQefdFD")}
"""The commonest dtypes by their codes. NumPy shares these objects too."""
_SIZES = {code: dtype.itemsize for code, dtype in NUMBERS.items()}
_NUMBER_CODES = {dtype.type: code for code, dtype in NUMBERS.items()}
_scalar_of: Any = np.float64().__reduce__()[0]
"""NumPy's own function from a dtype and bytes to a scalar, which its pickles call."""


def from_code(code: Any) -> np.dtype[Any]:
    """Parse a plain type code such as "<f4". NumPy's own parser accepts much more."""
    if type(code) is str and code in NUMBERS:
        return NUMBERS[code]
    require(_CODE.fullmatch(expect(code, str)), f"{code!r} is not a dtype")
    return np.dtype(code)


def is_plain(dtype: np.dtype[Any]) -> bool:
    """Whether `dtype.str` describes a dtype completely."""
    if dtype.metadata is not None or dtype.names is not None or dtype.subdtype is not None:
        return False
    if dtype.isbuiltin == USER_DEFINED or not _CODE.fullmatch(dtype.str):
        return False
    return np.dtype(dtype.str).type is dtype.type


def checked(dtype: Any) -> np.dtype[Any]:
    """Return the dtype for a type code, or for a dtype that `_build_dtype` made."""
    return dtype if isinstance(dtype, np.dtype) else from_code(dtype)


def used_bytes(dtype: np.dtype[Any]) -> list[Interval] | None:
    """Return the bytes of an item that belong to a field, or None if all do.

    The rest may be the fields that `array[["a", "b"]]` left out, so it is never saved.
    """
    if dtype.names is None and dtype.subdtype is None:
        return None
    spans: list[Interval] = []
    for start, stop in sorted(_spans(dtype, 0)):
        if spans and start <= spans[-1][1]:
            spans[-1] = spans[-1][0], max(stop, spans[-1][1])
        elif start < stop:
            spans.append((start, stop))
    return None if spans == [(0, dtype.itemsize)] else spans


def _spans(dtype: np.dtype[Any], at: int) -> list[Interval]:
    if dtype.subdtype and (inner := used_bytes(dtype.base)) is not None:
        starts = range(at, at + dtype.itemsize, dtype.base.itemsize)
        return [(item + start, item + stop) for item in starts for start, stop in inner]
    if dtype.names is None or dtype.kind != "V":
        return [(at, at + dtype.itemsize)]
    fields: Any = dtype.fields
    return [span for name in dtype.names for span in _spans(fields[name][0], at + fields[name][1])]


def _reduce_dtype(dtype: np.dtype[Any], saver: Saver) -> Any:
    spec: Any
    if dtype.names is not None:
        fields: list[Any] = [dtype.fields[name] for name in dtype.names]  # type: ignore[index]
        spec = {
            "names": list(dtype.names),
            "formats": [field[0] for field in fields],
            "offsets": [field[1] for field in fields],
            "titles": [field[2] if len(field) > 2 else None for field in fields],
            "itemsize": dtype.itemsize,
            "aligned": dtype.isalignedstruct,
            "base": dtype.type if dtype.kind == "V" else dtype.str,
        }
    elif dtype.subdtype is not None:
        spec = dtype.subdtype
    elif dtype.kind == "T":
        spec = {"coerce": dtype.coerce}  # type: ignore[attr-defined]
        if hasattr(dtype, "na_object"):
            spec["na_object"] = dtype.na_object
    elif dtype.isbuiltin == USER_DEFINED:  # Such as ml_dtypes.bfloat16.
        spec = dtype.type if dtype.isnative else [dtype.type, dtype.byteorder]
    elif not _CODE.fullmatch(dtype.str):
        return NotImplemented
    else:  # Where C's long and long long are the same size, only the letter tells them apart.
        spec = dtype.str if np.dtype(dtype.str).type is dtype.type else dtype.str[0] + dtype.char
    metadata = () if dtype.metadata is None else (dict(dtype.metadata),)
    return kinds.numpy_dtype, (spec, *metadata)


def build_dtype(loader: Loader, spec: Any, metadata: Any = None) -> np.dtype[Any]:
    dtype: np.dtype[Any]
    fields = _count_fields(loader, spec) if loader.restricted and type(spec) is not str else 0
    if isinstance(spec, type) and issubclass(spec, np.generic):
        dtype = np.dtype(spec)
    elif type(spec) is list:
        cls, order = spec
        require(isinstance(cls, type) and issubclass(cls, np.generic), "not a type of NumPy's")
        dtype = np.dtype(cls).newbyteorder(expect(order, str))
    elif type(spec) is tuple:
        base, shape = spec
        dtype = np.dtype((checked(base), tuple(expect(n, int) for n in expect(shape, tuple))))
    elif type(spec) is dict and "coerce" in spec:
        dtype = np.dtypes.StringDType(**spec)
    elif type(spec) is dict:
        dtype = _struct(spec)
    else:
        dtype = from_code(spec)
    if metadata is not None:
        dtype = np.dtype(dtype, metadata=expect(metadata, dict))
    if fields:
        loader.field_counts[id(dtype)] = fields, dtype
    return dtype


def _count_fields(loader: Loader, spec: Any) -> int:
    """Count the fields and titles at all levels. NumPy visits each, however often it is shared."""
    pending = [spec] if type(spec) is tuple else []
    if type(spec) is dict and "formats" in spec:
        titles = [title for title in expect(spec["titles"], list) if title is not None]
        pending = [*expect(spec["formats"], list), *titles]
    count = len(pending)
    while pending:
        if isinstance(part := pending.pop(), tuple | frozenset):
            count += len(part)
            pending += part
        elif id(part) in loader.field_counts:
            count += loader.field_counts[id(part)][0]
        limits.DTYPE_FIELDS.check(count, loader.url)
    return count


def _struct(spec: dict[str, Any]) -> np.dtype[Any]:
    layout: Any = {
        "names": [expect(name, str) for name in expect(spec["names"], list)],
        "formats": [checked(format) for format in expect(spec["formats"], list)],
        "offsets": [expect(offset, int) for offset in expect(spec["offsets"], list)],
        "titles": expect(spec["titles"], list),
        "itemsize": expect(spec["itemsize"], int),
    }
    for format, offset in zip(layout["formats"], layout["offsets"], strict=True):
        require(
            0 <= offset <= layout["itemsize"] - format.itemsize,
            "a field reaches outside its record",
        )
    dtype, base = np.dtype(layout, align=bool(spec["aligned"])), spec["base"]
    if base is np.void:
        return dtype
    if not (isinstance(base, type) and issubclass(base, np.void)):
        base = from_code(base)
        require(not base.hasobject and not dtype.hasobject, "objects cannot be in a union")
    return np.dtype((base, dtype))


def _reduce_scalar(value: np.generic, saver: Saver) -> Any:
    if code := _NUMBER_CODES.get(type(value)):
        return kinds.numpy_scalar, (code, value.data.tobytes())
    dtype = value.dtype
    if type(value) is not dtype.type:
        return NotImplemented
    content: Any
    if dtype.kind in "SU":  # An array would drop their trailing NULs.
        content = value[:]  # type: ignore[index]
    elif dtype.hasobject or dtype.names is not None:
        content = np.asarray(value).reshape(1)
    else:
        content = value.tobytes()
    return kinds.numpy_scalar, (dtype.str if is_plain(dtype) else dtype, content)


def build_scalar(loader: Loader, dtype: Any, content: Any) -> Any:
    if type(dtype) is str and type(content) is bytes and len(content) == _SIZES.get(dtype):
        return _scalar_of(NUMBERS[dtype], content)
    dtype = checked(dtype)
    if type(content) is np.ndarray:
        require(content.dtype.names is not None and content.size == 1, "not a record")
        return content.reshape(1)[0]
    loader.count_copy(len(expect(content, bytes, str)))
    if dtype.kind == "S" or (dtype.kind == "U" and type(content) is str):
        return dtype.type(expect(content, bytes, str))
    require(not dtype.hasobject and len(expect(content, bytes)) == dtype.itemsize, "bad scalar")
    return np.frombuffer(bytearray(content), dtype)[0] if content else dtype.type(content)


REDUCERS = {np.dtype: _reduce_dtype, np.generic: _reduce_scalar}
RULES = kind_rules(numpy_dtype=build_dtype, numpy_scalar=build_scalar)
