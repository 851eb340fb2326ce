"""The arrays of `joblib.dump`. joblib is not imported.

Its file is a pickle in which each array is a small wrapper object, followed at once by the array's
bytes or, for an array of objects, by a pickle of its own.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Literal

from archiver.checks import require
from archiver.codecs.core.loader import Loader
from archiver.codecs.core.rules import Rule, expect
from archiver.container.files.source_file import Window
from archiver.pickling.formats.raw_data import RawData
from archiver.pickling.parse.graph import Call, Supplied, SuppliedView, Symbol
from archiver.pickling.parse.parser import Parser
from archiver.pickling.parse.plain_views import PickledDtype, dtype_of

_ALIGNMENT = 16
WRAPPERS = {
    f"{package}joblib.{module}.{name}": name
    for package in ("", "sklearn.externals.")
    for module in ("numpy_pickle", "numpy_pickle_compat")
    for name in ("NumpyArrayWrapper", "NDArrayWrapper", "ZNDArrayWrapper")
}
"""The classes that stand for arrays. The last two are those of joblib 0.9 and older."""


def checked_shape(sizes: Any) -> list[int]:
    shape = [expect(count, int) for count in expect(sizes, tuple)]
    require(all(count >= 0 for count in shape), "an array has a negative size")
    return shape


def read_inline(parser: Parser, state: Any) -> Call:
    shape, dtype = checked_shape(expect(state, dict)["shape"]), dtype_of(state["dtype"])
    if dtype.has_objects:
        return expect(parser.parse_nested(), Call)
    stream: Any = parser.file
    if state.get("numpy_array_alignment_bytes") is not None:
        stream.read(stream.read(1)[0])
    file, start, size = stream.raw, stream.tell(), math.prod(shape) * dtype.itemsize
    require(start + size <= file.size, "it ends in the middle of an array")
    stream.seek(start + size)
    data = RawData(parser.url, "an array", size, partial(Window, file, start, size, _ALIGNMENT))
    return raw_array(data, state["subclass"], shape, state["order"] == "F", dtype, state["dtype"])


def raw_array(
    data: RawData, cls: Any, shape: list[int], is_fortran: Any, dtype: PickledDtype, made_by: Call
) -> Call:
    """Return the node of an array. `made_by` is the node of its dtype."""
    order: Literal["C", "F"] = "F" if is_fortran else "C"
    is_matrix = expect(cls, Symbol).name == "numpy.matrix"
    view: SuppliedView = {
        "type": "numpy.matrix" if is_matrix else "numpy.ndarray",
        "dtype": dtype.code,
        "shape": shape,
        "order": order,
        "itemsize": dtype.itemsize,
        "source": data,
    }
    return Call(Supplied(Rule(partial(_build, data, shape, order)), view.copy), (cls, made_by))


def _build(data: RawData, shape: Any, order: Any, loader: Loader, cls: Any, dtype: Any) -> Any:
    import numpy as np

    from archiver.codecs.numpy.subclasses import array_class

    is_raw = isinstance(dtype, np.dtype) and not dtype.hasobject and dtype.subdtype is None
    require(is_raw and dtype.itemsize * math.prod(shape) == data.size(), "not a dtype of raw bytes")
    if (mapped := data.mapped(loader)) is not None:
        array = np.ndarray(shape, dtype, mapped, order=order)
    else:
        array = np.empty(shape, dtype, order)
        if array.nbytes:
            data.fill(np.ndarray(array.nbytes, np.uint8, array.T if order == "F" else array).data)
    return array if array_class(cls) is np.ndarray else array.view(cls)
