"""NumPy arrays.

Raw bytes go to a store. The items of an array of Python objects stay in the stream, and are filled
in after the array is memoized, so that reference cycles through the array are kept.
"""

from __future__ import annotations

import math
import mmap
import re
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from archiver import kinds
from archiver.checks import require
from archiver.codecs.arrays import strided
from archiver.codecs.arrays.strided import HostMemory, Interval, StridedView
from archiver.codecs.core.loader import Incoming, Loader
from archiver.codecs.core.rules import expect, kind_rules
from archiver.codecs.core.saver import Saver
from archiver.codecs.numpy import dtypes, packs, sharing, subclasses
from archiver.codecs.numpy.packs import bytes_of
from archiver.container.format.records import Store, View
from archiver.container.write.plans import StorePlan
from archiver.storage.system import new_buffer

_NUMBER = re.compile(r"[<>|](b1|[iu][1248]|f[248]|c8|c16|[mM]8.*)")
_POINTER_BYTES = np.dtype(object).itemsize
_SLOT_BYTES = 8
"""An object array's offsets and strides are recorded as if a pointer had this size."""
ON_HOST = object()
"""In `Loader.placements`, asks for a JAX array as a NumPy array."""


class _Facts(NamedTuple):
    """What a dump needs to know of a dtype. It is worked out once for all arrays of that dtype."""

    dtype: Any
    record: View
    extra_arguments: tuple[Any, ...]
    used: list[Interval] | None
    layout: str
    """Arrays can share a pack if this is equal."""


_Raw = tuple[Any, View]


class _Arrays:
    def __init__(self) -> None:
        self.raw: list[_Raw] = []
        self.objects: list[StridedView] = []
        self._facts: dict[int, _Facts] = {}
        """By id, since dtypes that differ can be equal."""

    def facts(self, dtype: Any) -> _Facts:
        if (found := self._facts.get(id(dtype))) is None:
            record: View = {"dtype": dtype.str, "shape": ()}
            if names := dtype.names:
                record["fields"] = [(n, dtype[n].str, dtype.fields[n][1]) for n in names]
            extra = () if dtypes.is_plain(dtype) else (dtype,)
            used = None if dtype.hasobject else dtypes.used_bytes(dtype)
            found = self._facts[id(dtype)] = _Facts(
                dtype, record, extra, used, f"{dtype.str}{used}"
            )
        return found

    def strided_view(self, array: Any, record: View) -> StridedView:
        dtype = array.dtype
        layout = array.ctypes.data, array.shape, array.strides, dtype.itemsize, dtype.alignment
        return StridedView(*layout, record, array, self.facts(dtype).used)

    def _pack(self, alone: list[_Raw], saver: Saver) -> None:
        """Give a store to those of the arrays that are small and many."""
        by_layout: defaultdict[str, list[_Raw]] = defaultdict(list)
        for member in alone:
            array = member[0]
            if array.nbytes <= packs.SMALL_BYTES and array.flags.c_contiguous:
                by_layout[self.facts(array.dtype).layout].append(member)
        for members in by_layout.values():
            if len(members) >= packs.FEWEST_ARRAYS:
                facts = self.facts(members[0][0].dtype)
                packs.plan(members, facts.used, number_width(facts.dtype), saver)

    def _groups_after_packing(self, saver: Saver) -> list[list[StridedView]]:
        owners = {id(array) for array, _ in self.raw if array.flags.owndata}
        if len(owners) == len(self.raw):  # Then none can share memory with another.
            self._pack(self.raw, saver)
            return [[self.strided_view(*each)] for each in self.raw if "store" not in each[1]]
        groups = list(sharing.groups([self.strided_view(*each) for each in self.raw]))
        self._pack([(view.owner, view.record) for view, *others in groups if not others], saver)
        return [group for group in groups if "store" not in group[0].record]

    def plan(self, saver: Saver) -> None:
        for group in self._groups_after_packing(saver):
            array, memory = group[0].owner, HostMemory(group)
            width = number_width(array.dtype)
            if len(group) == 1 and array.flags.c_contiguous and group[0].fields is None:
                group[0].record["offset"], group[0].record["strides"] = 0, array.strides
                address = group[0].address
                plan = strided.plan_contiguous("numpy", {}, address, array.nbytes, memory, width)
            else:
                plan = strided.plan_store("numpy", {}, group, memory, width)
            _link(group, saver.add_store(plan))
        for group in sharing.groups(self.objects):
            slots = strided.arrange(group).size // _POINTER_BYTES
            saver.object_slots += slots
            _link(group, saver.add_store(StorePlan("numpy-objects", {"slots": slots}, 0, ())))
            for view in group:
                view.record.update(_rescale(view.record, _POINTER_BYTES, _SLOT_BYTES))


def _link(group: list[StridedView], store: int) -> None:
    for view in group:
        view.record["store"] = store


def _rescale(record: View, unit: int, new_unit: int) -> View:
    strides = [stride // unit * new_unit for stride in record["strides"]]
    return {"offset": record["offset"] // unit * new_unit, "strides": strides}


def number_width(dtype: np.dtype[Any]) -> int:
    width = dtype.itemsize // 2 if dtype.kind == "c" else dtype.itemsize
    is_number = dtype.kind in "fciumM" or dtype.isbuiltin == dtypes.USER_DEFINED
    return width if is_number and width in (2, 4, 8) else 0


def add_view(dtype: Any, shape: tuple[int, ...], saver: Saver) -> tuple[View, Any]:
    """Add an incomplete view for an array. Return the view, and the arguments of its kind."""
    facts = saver.collector(_Arrays).facts(dtype)
    record = facts.record.copy()
    record["shape"] = shape
    return record, (saver.add_view(record), *facts.extra_arguments)


def _reduce_array(array: Any, saver: Saver) -> Any:
    if type(array) is np.memmap:
        array = np.asarray(array)
    elif type(array) is not np.ndarray:
        return subclasses.reduce_subclass(array)
    dtype, arrays = array.dtype, saver.collector(_Arrays)
    record, args = add_view(dtype, array.shape, saver)
    if not dtype.hasobject:
        if not array.flags.writeable:
            record["readonly"] = True
        if array.nbytes:
            record["itemsize"] = dtype.itemsize
            arrays.raw.append((array, record))
        return kinds.numpy_array, args

    view = arrays.strided_view(array, record)
    whole_slots = not any(step % _POINTER_BYTES for step in (view.address, *array.strides))
    if dtype.kind == "O" and array.size and whole_slots:
        arrays.objects.append(view)
        kind, source = kinds.numpy_objects, _without_broadcast(array)
    else:
        record["order"] = "F" if array.flags.fnc else "C"
        saver.object_slots += array.size * _slots_in(dtype)
        kind, source = kinds.numpy_unfilled, array
    content = [source[name] for name in dtype.names] if dtype.names else source.ravel().tolist()
    return kind, args, (content, array.flags.writeable), None, None, kinds.numpy_fill


def _without_broadcast(array: Any) -> Any:
    return array[(*(slice(None) if step else slice(1) for step in array.strides), ...)]


def _open_raw(store: Store, views: list[View], loader: Loader) -> Incoming:
    stored = strided.buffer_of(store)
    if "pack" in store.meta and not stored.extents and 0 < stored.size <= packs.MOST_BYTES:
        pack = packs.Pack(stored.size)
        return Incoming(pack, stored.reads(memoryview(pack.memory)))
    mapped = None if stored.extents else loader.map(store)
    stored = stored if mapped else stored.narrowed(views)
    memory: Any
    owner = None
    if mapped is not None:
        memory = np.frombuffer(mapped, np.uint8)
    elif stored.extents:
        memory = np.frombuffer(mmap.mmap(-1, stored.size, access=mmap.ACCESS_COPY), np.uint8)
    elif _is_whole_array(views, stored.size):
        # The array then owns its data, as most saved arrays did, and can be resized.
        memory, owner = np.empty(views[0]["shape"], views[0]["dtype"]), views[0]
    else:
        # A large buffer is aligned, so on a CPU, JAX uses it without a copy.
        memory = np.frombuffer(new_buffer(stored.size), np.uint8)
    return Incoming((memory, owner), stored.reads(bytes_of(memory).data), mapped is not None)


def _is_whole_array(views: list[View], size: int) -> bool:
    code = views[0]["dtype"]
    if "readonly" in views[0] or not _NUMBER.fullmatch(code):
        return False
    return strided.is_whole(views, dtypes.from_code(code).itemsize, size)


def _open_objects(store: Store, views: list[View], loader: Loader) -> Incoming:
    loader.claim_slots(slots := expect(store.meta["slots"], int))
    return Incoming(np.empty(slots, object), ())


def _slots_in(dtype: Any) -> int:
    """Return how many objects one item holds."""
    if not dtype.hasobject or not dtype.itemsize:
        return 0
    if dtype.names:
        return sum(_slots_in(dtype[name]) for name in dtype.names)
    return math.prod(dtype.shape) * _slots_in(dtype.base) if dtype.subdtype else 1


def _dtype_of(view: View, dtype: Any) -> Any:
    if dtype is None:
        return dtypes.from_code(view["dtype"])
    dtype = dtypes.checked(dtype)
    if dtype.isbuiltin == dtypes.USER_DEFINED and view["dtype"].startswith(">"):
        dtype = dtype.newbyteorder(">")  # Release 1.0.0 wrote the byte order in the view alone.
    return dtype


def build_array(loader: Loader, number: Any, given: Any = None) -> Any:
    view = loader.view(number)
    dtype = dtypes.NUMBERS.get(view["dtype"]) if given is None else None
    if dtype is None:
        dtype = _dtype_of(view, given)
        if dtype.hasobject or dtype.subdtype is not None:
            raise ValueError("objects cannot be made of raw bytes")
    if "store" not in view:
        require(not math.prod(view["shape"]) * dtype.itemsize, "an array has no store")
        array = np.ndarray(view["shape"], dtype)
    elif type(fetched := loader.fetched(view, "numpy")) is packs.Pack:
        array = fetched.array(view, dtype)
    else:
        memory, owner = fetched
        if owner is view and given is None:
            return memory
        shape, strides, offset = strided.checked_view(view, dtype.itemsize, memory.nbytes)
        array = np.ndarray(shape, dtype, bytes_of(memory), offset, strides)
    if view.get("readonly"):
        array.flags.writeable = False
    return array


def _build_objects(loader: Loader, number: Any, given: Any = None) -> Any:
    dtype = _dtype_of(view := loader.view(number), given)
    require(dtype.kind == "O" and dtype.names is None, "not an array of objects")
    slots = loader.fetched(view, "numpy-objects")
    record: View = {**view, **_rescale(view, _SLOT_BYTES, _POINTER_BYTES)}
    shape, strides, offset = strided.checked_view(record, _POINTER_BYTES, slots.nbytes)
    return np.ndarray(shape, dtype, slots, offset, strides)


def _build_unfilled(loader: Loader, number: Any, given: Any = None) -> Any:
    dtype = _dtype_of(view := loader.view(number), given)
    require(dtype.hasobject, "not an array of objects")
    loader.claim_slots(math.prod(view["shape"]) * _slots_in(dtype))
    return np.zeros(view["shape"], dtype, view["order"])


def _fill(loader: Loader, array: Any, state: Any) -> None:
    content, writeable = state
    require(expect(array, np.ndarray).dtype.hasobject, "not an array of objects")
    if array.dtype.names:
        for name, values in zip(array.dtype.names, expect(content, list), strict=True):
            array[name] = expect(values, np.ndarray)
    elif array.size:
        target = _without_broadcast(array)
        require(len(expect(content, list)) == target.size, "an array has the wrong length")
        target[...] = np.fromiter(content, object, target.size).reshape(target.shape)
    array.flags.writeable = bool(writeable)


REDUCERS = {np.ndarray: _reduce_array}
STORES = {"numpy": _open_raw, "numpy-objects": _open_objects}
RULES = kind_rules(
    numpy_array=build_array,
    numpy_objects=_build_objects,
    numpy_unfilled=_build_unfilled,
    numpy_fill=_fill,
)
