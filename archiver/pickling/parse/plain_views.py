"""Read an array's dtype and shape from a plain pickle, without importing NumPy or torch."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from archiver.checks import require
from archiver.codecs.core import table
from archiver.codecs.core.rules import expect
from archiver.pickling.parse.graph import Call, Supplied, SuppliedView, Symbol

_HOLDS_OBJECTS = 1
_NUMPY = re.compile(r"numpy\._?core\.(?:multiarray|numeric)\.(_reconstruct|_frombuffer)")
TENSORS = {f"torch._utils._rebuild_tensor{version}" for version in ("", "_v2", "_v3")}
PARAMETERS = {f"torch._utils._rebuild_parameter{more}" for more in ("", "_with_state")}


class PickledDtype(NamedTuple):
    code: str
    itemsize: int
    has_objects: bool


def dtype_of(node: Any) -> PickledDtype:
    """Read the call of `numpy.dtype`. Whoever builds an array checks this against the real one."""
    require(expect(node, Call).name == "numpy.dtype", "not a dtype")
    code = node.args[0]
    if type(code) is not str:  # A library's own type, such as bfloat16, is named by its class.
        code = expect(code, Symbol).name or ""
    _, order, _, _, _, itemsize, _, flags, *extra = expect(node.states[0][1], tuple)
    if expect(itemsize, int) < 0:
        itemsize = int(code[1:])
    if code in ("M8", "m8"):
        unit, count, *_ = extra[0][1]
        # Before protocol 3, bytes are pickled as a call that encodes text.
        unit = expect(unit.args[0], str) if type(unit) is Call else expect(unit, bytes).decode()
        code += "" if unit == "generic" else f"[{'' if count == 1 else expect(count, int)}{unit}]"
    code = "|O" if code.startswith("O") else expect(order, str) + code
    return PickledDtype(code, _count(itemsize), bool(expect(flags, int) & _HOLDS_OBJECTS))


def view_of(node: Call) -> SuppliedView:
    """Return what a manifest's view would say of a node, or nothing."""
    if type(node.callee) is Supplied:
        return node.callee.view
    name = node.name or ""
    with suppress(ValueError, TypeError, LookupError):  # Loading will say what is wrong with it.
        if name in TENSORS:
            return _tensor(name, node.args)
        if name in PARAMETERS and expect(node.args[0], Call).name in TENSORS:
            return {**view_of(node.args[0]), "type": "torch.nn.Parameter"}
        if match := _NUMPY.fullmatch(name):
            return _array(node, match[1])
    return {}


def nbytes_of(nodes: Iterable[Any]) -> int:
    """Add up the arrays of a plain file. Tensors count no further than their storage reaches."""
    covered: dict[Any, int] = {}
    for node in nodes:
        is_own = type(node) is Call and node.name not in PARAMETERS
        view = view_of(node) if is_own else SuppliedView()
        if "itemsize" in view:
            size, source = math.prod(view["shape"]) * view["itemsize"], view.get("source")
            size += covered.get(source, 0)
            covered[source] = min(size, source.size()) if source else size
        elif "nbytes" in view:
            covered[node] = view["nbytes"]
    return sum(covered.values())


def _counts(values: Any) -> list[int]:
    return [_count(count) for count in expect(values, tuple)]


def _count(value: Any) -> int:
    require(0 <= expect(value, int) < 2**63, "a size is out of range")
    return value


def _array(node: Call, maker: str) -> SuppliedView:
    if maker == "_frombuffer":
        cls, (_, dtype, shape, *_) = "numpy.ndarray", node.args
    else:
        cls, (_, shape, dtype, *_) = expect(node.args[0], Symbol).name, node.states[0][1]
    code, itemsize, has_objects = dtype_of(dtype)
    view: SuppliedView = {"type": cls or "", "dtype": code, "shape": _counts(shape)}
    return view if has_objects else {**view, "itemsize": itemsize}


def _tensor(name: str, args: tuple[Any, ...]) -> SuppliedView:
    storage, offset, shape, steps, *rest = args
    view: SuppliedView = {"type": "torch.Tensor", "shape": _counts(shape)}
    if type(expect(storage, Call).callee) is not Supplied:
        return view
    dtype, bits = storage.callee.view["dtype"], rest[2:]
    if name.endswith("_v3"):
        dtype, bits = (expect(rest[2], Symbol).name or "").removeprefix("torch."), rest[3:]
    width = table.torch_itemsize(dtype)
    flags = expect(bits[0], dict) if bits else {}
    return {
        **view,
        "conj": bool(flags.get("conj")),
        "neg": bool(flags.get("neg")),
        "dtype": dtype,
        "itemsize": width,
        "strides": [step * width for step in _counts(steps)],
        "offset": expect(offset, int) * width,
        "source": storage.callee.view["source"],
    }
