"""Subclasses of ndarray: a plain array, the class, and the instance's attributes."""

from __future__ import annotations

import copyreg
import importlib
from typing import Any

import numpy as np

from archiver import kinds
from archiver.checks import require
from archiver.codecs.core.loader import Loader
from archiver.codecs.core.rules import (
    check_attributes,
    expect,
    kind_rules,
    pickles_like,
    set_attributes,
)

_MASKED_INTERNALS = {"_mask", "_fill_value"}
_INHERITED = {"_optinfo", "_basedict"}
"""Dicts whose entries become the attributes of each array that is made from a masked one."""
_RECONSTRUCT = np.empty(0).__reduce__()[0]


def reduce_subclass(array: Any) -> Any:
    cls, plain = type(array), np.ndarray.view(array, np.ndarray)
    attributes = dict(getattr(array, "__dict__", {}))
    if cls is np.recarray:  # cloudpickle saves a class by value if its module is not imported.
        importlib.import_module(cls.__module__)
    if array is np.ma.masked:
        return kinds.numpy_masked_constant, ()
    if isinstance(array, np.ma.MaskedArray) and pickles_like(cls, np.ma.MaskedArray):
        mask = None if np.ma.getmask(array) is np.ma.nomask else np.ma.getmask(array)
        fill = attributes["_fill_value"]
        state = {name: value for name, value in attributes.items() if name not in _MASKED_INTERNALS}
        return (
            kinds.numpy_masked,
            (cls, plain, mask, fill),
            state,
            None,
            None,
            kinds.numpy_attributes,
        )
    if pickles_like(cls, np.ndarray) and not isinstance(array, np.memmap):
        slots = {name: getattr(array, name) for name in _slots(cls) if hasattr(array, name)}
        state = {**attributes, **slots}
        return kinds.numpy_subclass, (cls, plain), state or None, None, None, kinds.numpy_attributes

    # The class pickles its own state, but probably still calls NumPy's private `_reconstruct`.
    reduced = array.__reduce_ex__(4)
    if isinstance(reduced, tuple) and reduced[0] is _RECONSTRUCT:
        return (kinds.numpy_blank, reduced[1][:1], *reduced[2:])
    return reduced


def _slots(cls: type) -> list[str]:
    return copyreg._slotnames(cls)  # type: ignore[attr-defined]


def array_class(cls: Any) -> Any:
    require(isinstance(cls, type) and issubclass(cls, np.ndarray), "not a class of arrays")
    return np.ndarray if cls is np.memmap else cls


def _build_subclass(loader: Loader, cls: Any, plain: Any) -> Any:
    return expect(plain, np.ndarray).view(array_class(cls))


def build_masked(loader: Loader, cls: Any, plain: Any, mask: Any, fill: Any) -> Any:
    require(issubclass(array_class(cls), np.ma.MaskedArray), "not a class of masked arrays")
    array = expect(plain, np.ndarray).view(cls)
    if mask is not None:
        expect(mask, np.ndarray, np.bool_, np.void)
        fits = mask.shape == plain.shape and mask.dtype == np.ma.make_mask_descr(plain.dtype)
        require(fits, "the mask does not fit its array")
        array._mask = mask
    array._fill_value = fill
    return array


def _set_attributes(loader: Loader, array: Any, state: Any) -> None:
    require(isinstance(array, np.ndarray) and array is not np.ma.masked, "not an array")
    state = dict(expect(state, dict))
    if isinstance(array, np.ma.MaskedArray):
        require(_MASKED_INTERNALS.isdisjoint(state), "a mask may not be set as an attribute")
        for name in state.keys() & _INHERITED:
            check_attributes(loader, array, state[name])
            state[name] = dict(state[name])  # The stream may not have finished filling it.
        if "_baseclass" in state:
            array_class(base := state.pop("_baseclass"))
            vars(array)["_baseclass"] = base
    slots = _slots(type(array))
    for name in slots:
        if name in state:
            setattr(array, name, state[name])
    if rest := {name: value for name, value in state.items() if name not in slots}:
        set_attributes(loader, array, rest)


RULES = kind_rules(
    numpy_subclass=_build_subclass,
    numpy_masked=build_masked,
    numpy_masked_constant=lambda loader: np.ma.masked,
    numpy_attributes=_set_attributes,
)
