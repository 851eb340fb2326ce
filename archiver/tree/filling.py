"""`load_into`: match a target with what was saved, check all of it, and only then fill it."""

from __future__ import annotations

import sys
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from archiver.arguments import argument
from archiver.codecs.arrays.casts import LossyCasts
from archiver.codecs.arrays.footprints import Coverage
from archiver.codecs.numpy.unloaded import Unloaded
from archiver.errors import ArchiveError, ArgumentTypeError, MismatchError, printable, shown
from archiver.pickling.load.loading import Building
from archiver.pickling.load.options import LoadOptions
from archiver.runtime.progress import Meter
from archiver.tree import arrays, members, selection
from archiver.tree.node import Node, naming_damage
from archiver.tree.transfer import (
    Move,
    Transfer,
    can_assign,
    can_cast,
    check_repeats,
    footprint,
    is_tensor,
)

if TYPE_CHECKING:
    from archiver.codecs.torch import modules, targets

_SCALARS = (type(None), bool, int, float, complex, str, bytes, np.generic)
_PARTLY = "The target is partly filled, so do not use it as it is."


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    """What the target has, and was not saved."""
    unexpected_keys: list[str]
    """What was saved, and the target lacks."""


class _Faults(NamedTuple):
    missing: list[str]
    unexpected: list[str]
    others: list[str]


class _Module(NamedTuple):
    module: Any
    prefix: str
    members: modules.Members
    saved: dict[str, Node]
    root: Node | None


def fill(target: Any, root: Node, options: LoadOptions, *, strict: bool) -> IncompatibleKeys:
    """Fill a target from what `options.select` names under a node. See `archiver.load_into`."""
    with closing(Meter(options.progress, "Loading")) as meter:
        filling = _Filling(root, options, strict, meter)
        try:
            with naming_damage(root.contents):
                return filling.run(target)
        except ArchiveError as error:
            if filling.has_begun:
                error.args = (f"{error} {_PARTLY}", *error.args[1:])
            raise


def _is_module(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.nn"), "Module", ()))


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value)


def _is_plain(value: Any) -> bool:
    """Whether a value is a scalar, or a list or a tuple of them. It is replaced as a whole."""
    is_sequence = isinstance(value, list | tuple)
    return all(map(_is_plain, value)) if is_sequence else isinstance(value, _SCALARS)


def _has_memory(target: Any) -> bool:
    """Whether writing to an array's memory is all that it takes to fill it."""
    if not is_tensor(target):
        return not target.dtype.hasobject and not hasattr(target, "_mask")
    from archiver.codecs.torch import targets

    return targets.has_memory(target)


def _joined(name: str, key: Any) -> str:
    return f"{name}.{key}" if name else str(key)


class _Filling:
    def __init__(self, root: Node, options: LoadOptions, strict: bool, meter: Meter) -> None:
        self._root, self._options, self._strict, self._meter = root, options, strict, meter
        self._building = Building(root.contents, replace(options, progress=False))
        self._building.order.add(root.raw)
        self._transfer = Transfer(root.contents, options.verify, meter)
        self._deferring: modules.Deferring | None = None
        self._has_assigned = False
        self._arrays: dict[str, Any] = {}
        """All the target's arrays, by their dotted names."""
        self._found = _Faults([], [], [])
        self._modules: list[_Module] = []
        self._moves: list[Move] = []
        self._assignments: list[Callable[[], object]] = []
        self._dense: dict[int, Unloaded | None] = {}
        self._casts = LossyCasts()

    @property
    def has_begun(self) -> bool:
        has_copied = self._deferring is not None and self._deferring.has_written
        return self._transfer.has_begun or self._has_assigned or has_copied

    def run(self, target: Any) -> IncompatibleKeys:
        self._node = selection.select(self._root, self._options.select, self._building.build)
        if _is_plain(target):
            raise self._cannot_fill("", target)
        self._match("", target, self._node)
        self._check_ahead()
        if self._modules:
            self._load_modules()
        missing = self._without_tied(self._found.missing)
        self._raise_for(self._found._replace(missing=missing), hooks_ran=True)
        if self._deferring:
            self._deferring.read_kept()
            self._moves += [Move(*each) for each in self._deferring.take_reads()]
        self._move(self._moves, self._transfer)
        for assign in self._assignments:
            self._has_assigned = True
            assign()
        self._warn_of_meta(set(missing))
        self._casts.warn(self._root.contents.url, stacklevel=4)
        return IncompatibleKeys(missing, self._found.unexpected)

    # Matching

    def _match(self, name: str, target: Any, saved: Node | dict[Any, Node] | None) -> None:
        """`saved` is None if it is missing, and a dict if it was gathered from dotted keys."""
        if _is_array(target):
            self._arrays[name] = target
            if saved is None:
                self._found.missing.append(name)
            elif isinstance(saved, Node):
                self._match_array(name, target, saved)
            return
        if not (_is_module(target) or isinstance(target, Mapping | list | tuple)):
            raise self._cannot_fill(name, target)
        entries = self._entries(saved) if isinstance(saved, Node) else saved or {}
        if entries is None:
            assert isinstance(saved, Node)
            self._misfit(name, f"a {printable(saved.type)}", f"a {type(target).__name__}")
        elif _is_module(target):
            self._match_module(name, target, entries, saved if isinstance(saved, Node) else None)
        else:
            self._match_members(name, target, entries)

    def _entries(self, node: Node) -> dict[Any, Node] | None:
        if not (node.is_mapping or node.is_sequence):
            return arrays.state_dict_of(node)
        keyed = ((member.key, node.child(member)) for member in node.items())
        return {key if members.is_text(key) else self._build(key): child for key, child in keyed}

    def _match_members(self, name: str, target: Any, entries: dict[Any, Node]) -> None:
        dotted: dict[str, dict[str, Node]] = {}  # As safetensors spells nested dicts.
        for key, node in entries.items():
            if type(key) is str:
                first, _, rest = key.partition(".")
                dotted.setdefault(first, {})[rest] = node
        left = dict(entries)
        for key, value in list(
            target.items() if isinstance(target, Mapping) else enumerate(target)
        ):
            place, text = _joined(name, key), str(key)
            saved = left.pop(key if key in entries or text not in entries else text, None)
            if not _is_plain(value):
                inner = {} if saved or _is_array(value) else dotted.get(text, {})
                inner = {k: v for k, v in inner.items() if left.pop(f"{text}.{k}", None)}
                self._match(place, value, saved or inner or None)
            elif saved is None:
                self._found.missing.append(place)
            elif isinstance(target, MutableMapping | list):
                self._assignments.append(partial(target.__setitem__, key, self._build(saved.raw)))
            else:
                self._found.others.append(
                    f"{shown(place)} is in a {type(target).__name__}, which cannot be changed."
                )
        self._found.unexpected.extend(_joined(name, key) for key in left)

    def _match_array(self, name: str, target: Any, node: Node) -> None:
        saved = self._dense_of(node)
        if fault := _fault(name, target, node, saved):
            self._found.others.append(fault)
        elif saved and _has_memory(target):
            self._casts.note(name, saved.dtype, target.dtype)
            self._moves.append(Move(saved, target))
        elif not _is_array(value := self._build(node.raw)):
            self._misfit(name, f"a {printable(node.type)}", "an array")
        elif getattr(value, "is_meta", False):
            self._misfit(name, "a tensor on meta, with no data", "an array")
        elif hasattr(value, "_mask") and not hasattr(target, "_mask"):
            self._misfit(name, "a masked array", "an array that would lose the mask")
        elif value.shape != target.shape or is_tensor(value) != is_tensor(target):
            self._misfit(name, f"a {printable(node.type)} of shape {list(value.shape)}", "another")
        elif not can_assign(value, target):
            self._misfit(name, _kind_of(value), f"{_kind_of(target)}, which cannot hold that")
        else:
            self._casts.note(name, value.dtype, target.dtype)
            self._assignments.append(partial(self._assign, target, value))

    def _match_module(
        self, name: str, module: Any, entries: dict[Any, Node], root: Node | None
    ) -> None:
        from archiver.codecs.torch import modules

        found, prefix = modules.members_of(module), f"{name}." if name else ""
        self._arrays |= {prefix + key: tensor for key, tensor in found.tensors.items()}
        saved = {key if type(key) is str else shown(key): node for key, node in entries.items()}
        self._modules.append(_Module(module, prefix, found, saved, root))

    def _dense_of(self, node: Node) -> Unloaded | None:
        if id(node.raw) not in self._dense:
            self._dense[id(node.raw)] = arrays.dense_of(node)
        return self._dense[id(node.raw)]

    def _build(self, raw: Any) -> Any:
        return self._building.build(raw)

    # Checking

    def _check_ahead(self) -> None:
        """Raise before any of a module's code runs, if there is a fault that it cannot excuse."""
        every, sure = (_Faults(*map(list, self._found)) for _ in range(2))
        for _, prefix, found, saved, _ in self._modules:
            keys = dict.fromkeys([*found.tensors, *found.extra_states])
            for key in {**keys, **saved}:
                name, is_sure = prefix + key, not key.startswith(found.hooked)
                if key not in saved or key not in keys:
                    kind, is_sure = int(key in saved), is_sure and not found.judges_keys
                elif key in found.tensors:
                    tensor, node = found.tensors[key], saved[key]
                    if not (name := _fault(name, tensor, node, self._dense_of(node), True)):
                        continue
                    kind = 2
                else:
                    continue
                for faults in (every, sure) if is_sure else (every,):
                    faults[kind].append(name)
        missing = self._without_tied(every.missing)
        if sure.others or (self._strict and (sure.unexpected or set(sure.missing) & set(missing))):
            self._raise_for(every._replace(missing=missing), hooks_ran=False)

    def _without_tied(self, missing: list[str]) -> list[str]:
        """safetensors holds only one of the tensors that share memory. The others are filled."""
        if not missing:
            return []
        places = {name: footprint(a) for name, a in self._arrays.items() if _has_memory(a)}
        absent = set(missing)
        filled = Coverage(place for name, place in places.items() if name not in absent)
        return [name for name in missing if name not in places or places[name] not in filled]

    def _raise_for(self, faults: _Faults, hooks_ran: bool) -> None:
        titles = "Missing, so the target would keep its values", "Saved, and not in the target"
        lines = [
            f"{title}: {', '.join(map(shown, names))}."
            for title, names in zip(titles, faults)
            if names and self._strict
        ]
        if not lines and not faults.others:
            return
        remedy = "Check that the target is built as the saved one was"
        if lines:
            remedy += f", or {argument('select')} the part that matches it"
            remedy += "" if faults.others else ", or pass strict=False to fill the keys that match"
        state = "The module's load hooks have run" if hooks_ran else "Nothing was written"
        listed = "".join(f"\n  {line}" for line in (*lines, *faults.others))
        raise MismatchError(
            f"{self._node.where} does not fit the target:{listed}\n{remedy}."
            + ("" if self.has_begun else f" {state}.")
        )

    def _misfit(self, name: str, saved: str, target: str) -> None:
        self._found.others.append(_misfit(name, saved, target))

    def _cannot_fill(self, name: str, target: Any) -> ArgumentTypeError:
        return ArgumentTypeError(
            f"{self._root.contents.url}: {_named(name)} is a {type(target).__name__}, which cannot "
            "be filled in place. load_into takes torch modules, tensors, NumPy arrays, and dicts "
            f"and lists of them. Load anything else with {argument('select')}."
        )

    # Writing

    def _load_modules(self) -> None:
        from archiver.codecs.torch import modules

        # It also reads placeholders, which does not change the target.
        transfer = Transfer(self._root.contents, self._options.verify, self._meter)

        def read(pairs: Sequence[tuple[Unloaded, Any]]) -> None:
            self._move([Move(*each) for each in pairs], transfer)

        self._deferring = deferring = modules.Deferring(read, self._meta.materialise)
        states = [self._state(each, deferring) for each in self._modules]
        try:
            for module, prefix, *_ in self._modules:
                with deferring:
                    missing, unexpected, others = modules.load_state(module, states.pop(0))
                self._found.missing.extend(prefix + key for key in missing)
                self._found.unexpected.extend(prefix + key for key in unexpected)
                self._found.others.extend(printable(each, 1000) for each in others)
        finally:
            if deferring.failure:
                raise deferring.failure

    def _state(self, each: _Module, deferring: modules.Deferring) -> OrderedDict[str, Any]:
        from archiver.codecs.torch import modules, targets

        state, found = OrderedDict[str, Any](), each.members
        for key, node in each.saved.items():
            is_hooked = key.startswith(found.hooked)
            if not (is_hooked or key in found.tensors or key in found.extra_states):
                state[key] = None  # torch lists the key, and nothing looks at its value.
                continue
            saved = None if key.endswith(modules.EXTRA_STATE) else self._dense_of(node)
            if saved and (dtype := targets.dtype_of(saved)):
                if key in found.tensors:
                    self._casts.note(each.prefix + key, dtype, found.tensors[key].dtype)
                if key not in found.tensors or is_hooked:
                    check_repeats(saved, saved.count, node.where)
                state[key] = deferring.placeholder(saved, dtype)
            else:
                state[key] = self._build(node.raw)
        raw = dict(members.state_of(each.root.raw)).get("_metadata") if each.root else None
        if isinstance(versions := self._build(raw), dict):
            for record in versions.values():  # An earlier `assign=True` leaves this behind.
                if isinstance(record, dict):
                    record.pop("assign_to_params_buffers", None)
            state._metadata = {k: v for k, v in versions.items() if isinstance(v, dict)}  # type: ignore[attr-defined]
        return state

    def _all_tensors(self) -> Iterator[tuple[str, Any]]:
        yield from ((name, each) for name, each in self._arrays.items() if is_tensor(each))
        for _, prefix, found, *_ in self._modules:
            yield from ((prefix + key, each) for key, each in found.unsaved.items())

    @cached_property
    def _meta(self) -> targets.MetaTensors:
        from archiver.codecs.torch import targets

        return targets.MetaTensors((each for _, each in self._all_tensors()), self._options.device)

    def _move(self, moves: list[Move], transfer: Transfer) -> None:
        for move in moves:
            if is_tensor(move.target):
                self._meta.materialise(move.target)
        transfer.run(moves)

    def _assign(self, target: Any, value: Any) -> None:
        if not is_tensor(target):
            target[...] = value
            return
        self._meta.materialise(target)
        with sys.modules["torch"].no_grad():
            target.copy_(value.to_dense() if _has_memory(target) else value)

    def _warn_of_meta(self, missing: set[str]) -> None:
        left = [name for name, each in self._all_tensors() if each.is_meta and name not in missing]
        if left:
            warnings.warn(
                f"{self._root.contents.url}: {', '.join(map(shown, left))} stayed on the meta "
                "device: a buffer that is not persistent is never saved. Give it its values, or "
                "build only the parameters on meta, as accelerate's init_empty_weights does.",
                stacklevel=5,
            )


def _named(name: str) -> str:
    return shown(name) if name else "the target"


def _kind_of(array: Any) -> str:
    is_sparse = is_tensor(array) and "sparse" in str(array.layout)
    return printable(f"{array.layout} {array.dtype}" if is_sparse else array.dtype)


def _misfit(name: str, saved: str, target: str) -> str:
    return f"{shown(name) if name else 'It'} was saved as {saved}, and the target is {target}."


def _fault(
    name: str, target: Any, node: Node, saved: Unloaded | None, of_module: bool = False
) -> str:
    """Say why a saved value cannot go into an array, or return an empty string."""
    if saved is None and (node.is_mapping or node.is_sequence or members.is_text(node.raw)):
        return _misfit(name, f"a {printable(node.type)}", "an array")
    if saved is None and arrays.unwrapped(node).view.get("device") == "meta":
        return _misfit(name, "a tensor on meta, with no data", "an array")
    if is_tensor(target) and sys.modules["torch"].nn.parameter.is_lazy(target):
        return ""
    shape = node.shape if saved is None else tuple(saved.shape)
    is_old_scalar = of_module and shape == (1,) and not target.shape  # torch accepts that.
    if shape is not None and shape != tuple(target.shape) and not is_old_scalar:
        shapes = (f"of shape {printable(list(each))}" for each in (shape, target.shape))
        return _misfit(name, f"an array {next(shapes)}", next(shapes))
    if not is_tensor(target) and not target.flags.writeable:
        return f"{_named(name)} is read-only. Give it an array that can be written to."
    if _has_memory(target) and footprint(target).repeats():
        return f"{_named(name)} has items that share memory, as a broadcast has. Give it a copy."
    if saved and not can_cast(saved, target):
        return _misfit(name, printable(saved.dtype_name), f"{target.dtype}, which cannot hold that")
    return ""
