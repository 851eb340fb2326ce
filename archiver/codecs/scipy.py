"""Save and load SciPy's sparse arrays and matrices, as the NumPy arrays that they are made of.

SciPy's constructors sort, merge and downcast their input, so a load sets the attributes directly.
SciPy does not check indices when it computes, so an untrusted load checks them all.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from archiver import kinds
from archiver.checks import require
from archiver.codecs.core.loader import Loader
from archiver.codecs.core.rules import expect, instance, kind_rules, set_attributes
from archiver.codecs.core.saver import Saver
from archiver.container.format.records import View

_COMPRESSED = ("data", "indices", "indptr")
_PARTS = {
    "bsr": _COMPRESSED,
    "coo": ("data", "coords", "has_canonical_format"),
    "csc": _COMPRESSED,
    "csr": _COMPRESSED,
    "dia": ("data", "offsets"),
    "dok": ("dtype", "_dict"),
    "lil": ("dtype", "rows", "data"),
}
_INTERNALS = ("maxprint", "_shape", "_has_sorted_indices", "_has_canonical_format")
_NAMES = [f"{format}_{family}" for format in _PARTS for family in ("array", "matrix")]
_CLASSES = {name: getattr(sparse, name) for name in _NAMES}


def _reduce(matrix: Any, saver: Saver) -> Any:
    name = type(matrix).__name__
    if _CLASSES.get(name) is not type(matrix):
        return NotImplemented
    parts = {part: getattr(matrix, part) for part in _PARTS[matrix.format]}
    if "indptr" in parts and (used := matrix.indptr[-1]) < len(matrix.indices):
        parts.update(data=matrix.data[:used], indices=matrix.indices[:used])
    shape = [int(size) for size in matrix.shape]
    view: View = {"type": f"scipy.sparse.{name}", "dtype": matrix.dtype.str, "shape": shape}
    own = {
        k: v for k, v in vars(matrix).items() if k not in parts and _is_user_attribute(matrix, k)
    }
    args = saver.add_view(view), name, *parts.values()
    return kinds.scipy_sparse, args, own or None, None, None, kinds.scipy_attributes


def _is_user_attribute(matrix: Any, name: str) -> bool:
    """Whether an attribute is the user's, and not SciPy's."""
    return name not in (*_PARTS[matrix.format], *_INTERNALS) and not hasattr(type(matrix), name)


def _build(loader: Loader, number: Any, name: Any, *values: Any) -> Any:
    shape = tuple(expect(size, int) for size in loader.view(number)["shape"])
    require(shape and all(0 <= size < 2**63 for size in shape), "bad shape")
    cls, format = _CLASSES[name], name[:3]
    parts = dict(zip(_PARTS[format], values, strict=True))
    if loader.restricted:
        _CHECKS[format](shape, parts, format)
    matrix = cls((1,) * len(shape))
    vars(matrix).update(parts, _shape=shape)
    if "indptr" in parts:  # The empty matrix above has cached that it is sorted.
        for known in ("_has_sorted_indices", "_has_canonical_format"):
            vars(matrix).pop(known, None)
    return matrix


def fill_checked(matrix: Any, state: dict[str, Any]) -> None:
    """Give an empty matrix the state that a plain pickle holds for it, after checking that."""
    shape = tuple(operator.index(size) for size in expect(state["_shape"], tuple))
    require(shape and all(0 <= size < 2**63 for size in shape), "bad shape")
    parts = {name: state[name] for name in _PARTS[matrix.format]}
    _CHECKS[matrix.format](shape, parts, matrix.format)
    vars(matrix).update(parts, _shape=shape, maxprint=expect(state.get("maxprint", 50), int))


def _numbers(values: Any, ndim: int) -> Any:
    fits = expect(values, np.ndarray).ndim == ndim and values.dtype.kind in "biufc"
    require(fits, "the values are not numbers")
    return values


def _indices(values: Any, lowest: int, end: int) -> Any:
    fits = _numbers(values, 1).dtype.kind in "iu"
    fits = fits and (not values.size or lowest <= int(values.min()) <= int(values.max()) < end)
    require(fits, "an index is out of range")
    return values


def _check_compressed(shape: tuple[int, ...], parts: dict[str, Any], format: str) -> None:
    data = _numbers(parts["data"], 3 if format == "bsr" else 1)
    rows, columns = (1, *shape) if len(shape) == 1 else shape
    if format == "bsr":
        height, width = data.shape[1:]
        require(not rows % height and not columns % width, "the blocks do not fit the shape")
        rows, columns = rows // height, columns // width
    major, minor = (columns, rows) if format == "csc" else (rows, columns)
    ends = _indices(parts["indptr"], 0, len(data) + 1)
    fits = len(ends) == major + 1 and not ends[0] and (ends[:-1] <= ends[1:]).all()
    require(fits and len(_indices(parts["indices"], 0, minor)) == len(data), "bad index pointers")


def _check_coordinates(shape: tuple[int, ...], parts: dict[str, Any], format: str) -> None:
    count = len(_numbers(parts["data"], 1))
    for places, size in zip(expect(parts["coords"], tuple), shape, strict=True):
        require(len(_indices(places, 0, size)) == count, "an index has the wrong length")
    parts["has_canonical_format"] = bool(parts["has_canonical_format"])


def _check_diagonals(shape: tuple[int, ...], parts: dict[str, Any], format: str) -> None:
    offsets = _numbers(parts["offsets"], 1)
    require(offsets.dtype.kind == "i" and len(shape) == 2, "bad offsets")
    room = int(np.iinfo(offsets.dtype).max) - max(shape)  # SciPy adds sizes to them.
    distinct = len(np.unique(_indices(offsets, -max(room, shape[0]), max(room, shape[1]) + 1)))
    require(distinct == len(offsets) == len(_numbers(parts["data"], 2)), "bad offsets")


def _check_places(places: list[Any], size: int) -> None:
    fits = all(isinstance(place, int | np.integer) and 0 <= place < size for place in places)
    require(fits, "an index is out of range")


def _check_keys(shape: tuple[int, ...], parts: dict[str, Any], format: str) -> None:
    instance(parts["dtype"], np.dtype)
    # Copy it: the stream could still add entries to this dict after the check.
    entries = parts["_dict"] = dict(expect(parts["_dict"], dict))
    keys = [(key,) if len(shape) == 1 else expect(key, tuple) for key in entries]
    require(all(len(key) == len(shape) for key in keys), "a key has the wrong length")
    for axis, size in enumerate(shape):
        _check_places([key[axis] for key in keys], size)


def _check_lists(shape: tuple[int, ...], parts: dict[str, Any], format: str) -> None:
    instance(parts["dtype"], np.dtype)
    rows, columns = shape
    for name in ("rows", "data"):
        require(expect(parts[name], np.ndarray).shape == (rows,), "the rows do not fit the shape")
        parts[name] = np.fromiter((list(expect(row, list)) for row in parts[name]), object, rows)
    for places, values in zip(parts["rows"], parts["data"]):
        require(len(places) == len(values), "a row has the wrong length")
        _check_places(places, columns)


_CHECKS: dict[str, Callable[[tuple[int, ...], dict[str, Any], str], None]] = {
    **dict.fromkeys(("bsr", "csc", "csr"), _check_compressed),
    "coo": _check_coordinates,
    "dia": _check_diagonals,
    "dok": _check_keys,
    "lil": _check_lists,
}


def _set_attributes(loader: Loader, matrix: Any, state: Any) -> None:
    expect(matrix, *_CLASSES.values())
    require(
        all(_is_user_attribute(matrix, name) for name in expect(state, dict)),
        "an attribute is SciPy's",
    )
    set_attributes(loader, matrix, state)


REDUCERS = dict.fromkeys(_CLASSES.values(), _reduce)
RULES = kind_rules(scipy_sparse=_build, scipy_attributes=_set_attributes)
