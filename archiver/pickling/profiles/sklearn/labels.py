"""Rules for the names by which a plain pickle holds a `pandas.Index` of column labels.

People often give a `ColumnTransformer` the `columns` of a frame. Archives have their own kind for
an index. Any other use of these names, such as for a whole frame, needs the caller's trust.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from archiver.checks import require
from archiver.codecs.core.loader import Loader
from archiver.codecs.core.rules import Rule, expect
from archiver.pickling.profiles.review import Review
from archiver.pickling.profiles.sklearn import names
from archiver.pickling.profiles.sklearn.parts import check_stored

_TEXT = {"string": pa.string(), "large_string": pa.large_string()}
_NAMES = (str, int, type(None))
_ELSEWHERE = "for more than the labels of columns"


def rule(name: str, review: Review) -> Rule:
    rules = {
        "NA": Rule(value=pd.NA),
        "Index": Rule(value=pd.Index),
        "_new_Index": Rule(partial(_index, review)),
        "StringDtype": Rule(_text_dtype),
        "StringArray": Rule(value=pd.arrays.StringArray),
        "__pyx_unpickle_NDArrayBacked": Rule(
            partial(_blank, review), set_state=partial(_python_texts, review)
        ),
        "ArrowStringArray": Rule(lambda loader: object(), set_state=_arrow_texts),
        "type_for_alias": Rule(partial(_arrow_type, review)),
        "py_buffer": Rule(_buffer),
        "_restore_array": Rule(partial(_arrow_array, review)),
    }
    return rules[name.rpartition(".")[2]]


def _are_labels(values: Any) -> bool:
    if type(values) is not np.ndarray or values.ndim != 1 or values.dtype.kind not in "Oiu":
        return False
    check_stored(values, "the array of labels")
    return values.dtype != object or {str, np.str_, int}.issuperset(map(type, values))


def _index(review: Review, loader: Loader, cls: Any, state: Any) -> pd.Index:
    data, name = expect(state, dict).get("data"), state.get("name")
    is_text = type(data) in (pd.arrays.ArrowStringArray, pd.arrays.StringArray)
    if cls is not pd.Index or type(name) not in _NAMES or not (is_text or _are_labels(data)):
        raise review.untrusted(names.NEW_INDEX, _ELSEWHERE)
    return pd.Index(data, dtype=data.dtype, name=name, copy=True)


def _text_dtype(loader: Loader, storage: Any, *missing: Any) -> pd.StringDtype:
    require(all(each is pd.NA or type(each) is float for each in missing), "bad missing value")
    return pd.StringDtype(expect(storage, str), *missing)


def _blank(review: Review, loader: Loader, cls: Any, checksum: Any, state: None) -> object:
    if cls is not pd.arrays.StringArray:
        raise review.untrusted(names.NEW_PANDAS_ARRAY, _ELSEWHERE)
    return object()


def _python_texts(review: Review, loader: Loader, blank: object, state: Any) -> Any:
    dtype, values, *_ = expect(state, tuple)
    if not _are_labels(values):
        raise review.untrusted(names.NEW_PANDAS_ARRAY, _ELSEWHERE)
    return pd.arrays.StringArray(values.copy(), dtype=expect(dtype, pd.StringDtype))


def _arrow_texts(loader: Loader, blank: object, state: Any) -> Any:
    values = expect(expect(state, dict)["_pa_array"], pa.StringArray, pa.LargeStringArray)
    return pd.array(values, dtype=expect(state["_dtype"], pd.StringDtype))


def _arrow_type(review: Review, loader: Loader, alias: Any) -> pa.DataType:
    if expect(alias, str) not in _TEXT:
        raise review.untrusted(names.ARROW_TYPE, _ELSEWHERE)
    return _TEXT[alias]


def _buffer(loader: Loader, data: Any) -> pa.Buffer:
    """Arrow's offsets are checked once, so they must be in memory that cannot change."""
    return pa.py_buffer(bytes(expect(data, bytes, bytearray)))


def _arrow_array(review: Review, loader: Loader, parts: Any) -> pa.Array:
    kind, length, _, offset, buffers, *_ = expect(parts, tuple)
    if type(kind) is not pa.DataType or kind not in _TEXT.values():
        raise review.untrusted(names.NEW_ARROW_ARRAY, _ELSEWHERE)
    buffers = [expect(each, pa.Buffer, type(None)) for each in expect(buffers, list)]
    require([each is None for each in buffers[1:]] == [False, False], "it lacks a buffer")
    require(min(expect(length, int), expect(offset, int)) >= 0, "it has a negative size")
    values = pa.Array.from_buffers(kind, length, buffers, offset=offset)
    values.validate(full=True)
    return values
