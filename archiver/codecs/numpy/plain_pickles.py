"""Checked stand-ins for the private functions by which NumPy pickles itself.

`dtype.__setstate__` accepts flags and offsets that turn raw bytes into pointers, so it is never
called: a dtype is made afresh from its state.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from archiver import kinds
from archiver.checks import require
from archiver.codecs.core import table
from archiver.codecs.core.loader import Loader
from archiver.codecs.core.rules import Rule, expect
from archiver.codecs.numpy import dtypes
from archiver.codecs.numpy.subclasses import array_class

_ALIGNED_STRUCT = 0x80


def _dtype(loader: Loader, code: Any, align: Any = False, copy: Any = False) -> Any:
    return dtypes.build_dtype(loader, code if isinstance(code, type) else expect(code, str))


def _dtype_state(loader: Loader, blank: np.dtype[Any], state: Any) -> Any:
    _, order, subarray, names, fields, itemsize, _, flags, *extra = expect(state, tuple)
    metadata = extra[0] if extra else None
    spec: Any
    if names is not None:
        entries = [expect(fields, dict)[name] for name in expect(names, tuple)]
        spec = {
            "names": list(names),
            "formats": [entry[0] for entry in entries],
            "offsets": [entry[1] for entry in entries],
            "titles": [entry[2] if len(entry) > 2 else None for entry in entries],
            "itemsize": itemsize if blank.kind == "V" else blank.itemsize,
            "aligned": flags & _ALIGNED_STRUCT,
            "base": blank.type if blank.kind == "V" else order + blank.str[1:],
        }
    elif subarray is not None:
        spec = expect(subarray, tuple)
    elif blank.kind in "mM":
        metadata, (unit, count, _, _) = expect(metadata, tuple)
        unit = expect(unit, bytes).decode()
        spec = f"{order}{blank.kind}8" + ("" if unit == "generic" else f"[{count}{unit}]")
        metadata = metadata or None
    else:
        spec = blank.type if blank.isbuiltin == 2 else order + blank.str[1:]
    return dtypes.build_dtype(loader, spec, metadata)


def _blank(loader: Loader, cls: Any, shape: Any = None, typecode: Any = None) -> Any:
    # A text dtype, so that no rule accepts it as indices before its state has replaced its data.
    return np.ndarray.__new__(array_class(cls), (0,), "S1")


def _check_state(array: Any, state: Any) -> None:
    # Setting state frees the old data, which a view may still point to.
    require(array.size == 0 and array.base is None, "an array's state is set twice")
    shape, dtype, _, data = expect(state, tuple)[1:5]
    require(isinstance(dtype, np.dtype) and dtype.subdtype is None, "not a dtype")
    count = math.prod(expect(n, int) for n in expect(shape, tuple))
    if dtype.hasobject:
        require(len(expect(data, list)) == count, "an array has the wrong length")
    else:
        size = len(expect(data, bytes, bytearray, str))
        require(size == count * dtype.itemsize, "an array has the wrong length")


def _array_state(loader: Loader, array: Any, state: Any) -> Any:
    if type(array).__setstate__ in (np.ndarray.__setstate__, np.ma.MaskedArray.__setstate__):
        _check_state(array, state)  # Any other class is one that the caller has trusted.
    if isinstance(array, np.ma.MaskedArray):  # This sets the mask's state too, so unshare the mask.
        vars(array)["_mask"] = np.zeros(0, bool)
    array.__setstate__(state)
    return array


def _masked(loader: Loader, cls: Any, base: Any, shape: Any, typecode: Any) -> Any:
    require(issubclass(array_class(cls), np.ma.MaskedArray), "not a class of masked arrays")
    array = _blank(loader, cls)
    array._baseclass = array_class(base)
    return array


def _from_buffer(
    loader: Loader, data: Any, dtype: Any, shape: Any, order: Any, axes: Any = None
) -> Any:
    require(isinstance(dtype, np.dtype) and not dtype.hasobject, "not a dtype of raw bytes")
    if type(data) is bytearray and loader.stream_size:
        data = data.copy()  # A later dump could change it after it was checked as indices.
    flat = np.frombuffer(expect(data, bytes, bytearray), dtype)
    if order == "K" and axes is not None:
        return flat.reshape(shape).transpose(axes)
    return flat.reshape(shape, order=order)


def _string_dtype(loader: Loader, coerce: Any, *missing: Any) -> Any:
    options = dict(zip(("coerce", "na_object"), (bool(coerce), *missing)))
    return dtypes.build_dtype(loader, options)


def _scalar_type(name: str) -> Rule:
    renamed = {"bool": "bool_", "long": "int_", "ulong": "uint"}  # As NumPy 1 knows them.
    return Rule(value=vars(np).get(name) or getattr(np, renamed.get(name, name)))


_RECONSTRUCT = Rule(_blank, set_state=_array_state)

RULES = {
    f"{kinds.PREFIX}numpy_blank": _RECONSTRUCT,
    **{f"numpy.{name}": _scalar_type(name) for name in table.NUMPY_SCALARS.split()},
    **{f"numpy.{core}.multiarray._reconstruct": _RECONSTRUCT for core in ("core", "_core")},
    **{f"numpy.{core}.multiarray.scalar": Rule(dtypes.build_scalar) for core in ("core", "_core")},
    **{f"numpy.{core}.numeric._frombuffer": Rule(_from_buffer) for core in ("core", "_core")},
    "numpy._core._internal._convert_to_stringdtype_kwargs": Rule(_string_dtype),
    "numpy.dtype": Rule(_dtype, np.dtype, _dtype_state),
    "numpy.ndarray": Rule(value=np.ndarray),
    "numpy.matrix": Rule(value=np.matrix),
    "numpy.memmap": Rule(value=np.ndarray),
    "numpy.recarray": Rule(value=np.recarray),
    "numpy.rec.recarray": Rule(value=np.recarray),
    "numpy.ma.MaskedArray": Rule(value=np.ma.MaskedArray),
    "numpy.ma.core.MaskedArray": Rule(value=np.ma.MaskedArray),
    "numpy.ma.core.MaskedConstant": Rule(lambda loader: np.ma.masked),
    "numpy.ma.core._mareconstruct": Rule(_masked, set_state=_array_state),
}
