"""`restore_into`: match a training state with a step, and give each rank what it holds.

`read` checks the whole state, then fills its arrays. Other values change only in `finish`, when
all ranks have read the step.
"""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from archiver.checkpoints import nesting, per_rank
from archiver.checkpoints.per_rank import PerRank
from archiver.checkpoints.ranks import Ranks
from archiver.codecs.arrays.casts import LossyCasts
from archiver.errors import ArgumentTypeError, MismatchError, printable
from archiver.pickling.load.contents import Contents
from archiver.pickling.load.loading import Building
from archiver.pickling.load.options import LoadOptions
from archiver.runtime.progress import Meter
from archiver.tree import arrays, members, selection
from archiver.tree.node import Node, first_dump, naming_damage
from archiver.tree.transfer import Move, Transfer, can_cast, check_repeats, footprint, is_tensor

_MOST_FAULTS_SHOWN = 20

_Result = Callable[[], Any]
"""Completes one value of the state, and returns what belongs in its place."""


class Restoring:
    def __init__(
        self, contents: Contents, options: LoadOptions, ranks: Ranks, strict: bool
    ) -> None:
        self._contents, self._options, self._ranks, self._strict = contents, options, ranks, strict
        self._building = Building(contents, replace(options, progress=False))
        self._moves: list[Move] = []
        self._faults: list[str] = []
        self._wanted: list[Node] = []
        """The values that are loaded anew. `_built` then has them in the same order."""
        self._sharded: dict[tuple[int, ...], list[Any]] = {}
        """The state's distributed tensors, by shape."""
        self._generators: list[tuple[Any, Node, _Result]] = []
        self._last: list[Callable[[], object]] = []
        self.skipped: list[str] = []
        """The places of the `PerRank` values that another number of ranks saved."""
        self.casts = LossyCasts()

    def read(self, state: Any, meter: Meter) -> None:
        contents, building = self._contents, self._building
        with naming_damage(contents):
            building.order.add((root := first_dump(contents)).raw)
            node = selection.select(root, self._options.select, building.build)
            if isinstance(state, dict) and state and not _is_optimizer_state(state):
                # A job may leave out whole parts, but not some of a module's weights.
                self._result = self._match_members(state, node, hasattr(state, "_metadata"))
            elif _has_parts(state) and not isinstance(state, tuple):
                self._result = self._match(state, node)
            else:
                raise ArgumentTypeError(
                    f"{contents.url}: this {type(state).__name__} cannot be filled. Pass a dict "
                    "with the keys that were saved, or use restore()."
                )
            for match in self._last:
                match()
            self._raise_faults()
            self._built = building.build([each.raw for each in self._wanted])
            for target, saved, result in self._generators:
                if type(result()) is not type(target):
                    self._fault(saved, f"was saved as {saved.type}, not as {type(target).__name__}")
            self._raise_faults()
            Transfer(contents, self._options.verify, meter).run(self._moves)
        if contents.manifest and per_rank.NAME_IN_STREAM in contents.manifest.content.names:
            own = partial(per_rank.own_values, ranks=self._ranks, skipped=self.skipped)
            self._built = [own(v, place=n.place) for v, n in zip(self._built, self._wanted)]

    def finish(self) -> None:
        self._result()

    def _raise_faults(self) -> None:
        if faults := self._faults:
            more = len(faults) - _MOST_FAULTS_SHOWN
            lines = [*faults[:_MOST_FAULTS_SHOWN], *[f"And {more} more."] * (more > 0)]
            listed = "".join(f"\n  {printable(line, 400)}" for line in lines)
            raise MismatchError(
                f"{self._contents.url}: the step does not fit the state:{listed}\nBuild the state "
                "as the saved one was, or put None where you want the saved value as it is. With "
                "strict=False, a key that only one side has is no error."
            )

    def _fault(self, node: Node, text: str, value: Any = None) -> _Result:
        self._faults.append(f"{node.place or 'The state'} {text}.")
        return lambda: value

    def _load(self, node: Node) -> _Result:
        self._wanted.append(node)
        return partial(lambda index: self._built[index], len(self._wanted) - 1)

    def _match(self, target: Any, node: Node) -> _Result:
        if not _has_parts(target):
            return partial(_updated, target, self._load(node))
        if node.is_mapping and (found := selection.entry(node, per_rank.KEY)):
            if len(values := found.items()) != self._ranks.size:
                self.skipped.append(node.place)
                return lambda: target
            node = found.child(values[self._ranks.rank])
        if isinstance(target, PerRank):
            return partial(
                _call, partial(setattr, target, "value"), target, self._match(target.value, node)
            )
        if _is_generator(target):
            self._generators.append((target, node, loaded := self._load(node)))
            return partial(_updated, target, loaded)
        if _is_array(target):
            return self._match_array(target, node)
        if nesting.is_stateful(target):
            return partial(
                _call, target.load_state_dict, target, self._match_stateful(target, node)
            )
        if _is_optimizer_state(target) and self._has_optimizer_state(node):
            # Its tensors are sharded like the model's, so the model must be matched first.
            results: list[_Result] = []
            self._last.append(lambda: results.append(self._match_optimizer(target, node)))
            return partial(_updated, target, lambda: results[0]())
        return self._match_members(target, node)

    def _entries(self, node: Node) -> dict[Any, Node] | None:
        if not (node.is_mapping or node.is_sequence):
            return arrays.state_dict_of(node)
        keyed = ((member.key, node.child(member)) for member in node.items())
        return {k if members.is_text(k) else self._building.build(k): v for k, v in keyed}

    def _match_members(self, target: Any, node: Node, needs_all: bool = True) -> _Result:
        if (entries := self._entries(node)) is None:
            return self._fault(node, f"was saved as {node.type}, not as {type(target).__name__}")
        results = {}
        for key, value in target.items() if isinstance(target, dict) else enumerate(target):
            if saved := _take(entries, key):
                results[key] = self._match(value, saved)
            elif self._strict:
                self._fault(node.at(None, f"[{key!r}]"), "was not saved")
        for saved in entries.values() if self._strict and needs_all else ():
            self._fault(saved, "was saved, and is not in the state")

        def finish() -> Any:
            new = {key: result() for key, result in results.items()}
            if isinstance(target, tuple):
                return nesting.like_tuple(target, (new.get(*pair) for pair in enumerate(target)))
            for key, value in new.items():
                target[key] = value
            return target

        return finish

    def _match_array(self, target: Any, node: Node) -> _Result:
        if (saved := arrays.dense_of(node)) is None:
            return self._fault(node, f"was saved as {node.type}, not as a dense array")
        shape = tuple(target.size() if is_tensor(target) else target.shape)
        if tuple(saved.shape) != shape:
            return self._fault(node, f"was saved with the shape {[*saved.shape]}, not {[*shape]}")
        if not can_cast(saved, target):
            cause = f"was saved as {saved.dtype_name}, which cannot be cast to {target.dtype}"
            return self._fault(node, cause)
        self.casts.note(node.place, saved.dtype, target.dtype)
        try:
            shards = _shards(target)
        except ValueError as error:
            return self._fault(node, f"cannot be filled: {error}")
        if hasattr(target, "device_mesh"):
            self._sharded.setdefault(shape, []).append(target)
        self._moves += [Move(saved, local, corner) for corner, local in shards]
        return lambda: target

    def _match_stateful(self, target: Any, node: Node) -> _Result:
        """Return what to pass to the object's `load_state_dict`."""
        if _is_a(target, "torch.optim", "Optimizer"):
            if self._has_optimizer_state(node):
                return self._match_optimizer(target, node)
        else:
            state = target.state_dict()
            if _is_a(target, "torch.nn", "Module") or _holds(state, _is_distributed):
                return self._match(state, node)
        loaded = self._load(node)  # One process may have saved the object itself.
        return lambda: value.state_dict() if nesting.is_stateful(value := loaded()) else value

    def _has_optimizer_state(self, node: Node) -> bool:
        return node.is_mapping and selection.entry(node, "param_groups") is not None

    def _match_optimizer(self, target: Any, node: Node) -> _Result:
        """Match an optimizer, or its state dict. A new one has no tensors yet, so make them."""
        parts = self._entries(node) or {}
        saved = (self._entries(state) if (state := parts.pop("state", None)) else None) or {}
        groups = self._entries(parts["param_groups"]) or {}
        names = [self._building.build(selection.child(g, "params").raw) for g in groups.values()]
        is_dict = isinstance(target, dict)
        ours = [g["params"] for g in (target["param_groups"] if is_dict else target.param_groups)]
        sizes = [
            [len(each) if type(each) is list else 0 for each in side] for side in (names, ours)
        ]
        if sizes[0] != sizes[1]:
            return self._fault(node, "was saved with {} parameters, not {}".format(*sizes))
        results: dict[Any, dict[Any, _Result]] = {}
        for name, own in (pair for group in zip(names, ours) for pair in zip(*group)):
            if members.is_text(name) and (found := _take(saved, name)):
                present = (target["state"] if is_dict else target.state).get(own, {})
                results[name] = {
                    key: self._match_moment(present.get(key), None if is_dict else own, value)
                    for key, value in (self._entries(found) or {}).items()
                }
        for other in saved.values():
            self._fault(other, "belongs to no parameter")
        rest = {key: self._load(value) for key, value in parts.items()}
        return lambda: {
            "state": {name: {k: v() for k, v in each.items()} for name, each in results.items()},
            **{key: value() for key, value in rest.items()},
        }

    def _match_moment(self, present: Any, parameter: Any, node: Node) -> _Result:
        """Match one value that an optimizer keeps for a parameter."""
        from archiver.codecs.torch import targets

        saved = arrays.dense_of(node)
        if _has_parts(present):
            return self._match(present, node)
        if not (saved and saved.is_tensor and (dtype := targets.dtype_of(saved))):
            return self._load(node)
        shape, torch = tuple(saved.shape), sys.modules["torch"]
        if parameter is None and (alike := self._sharded.get(shape)):
            if len({(each.device_mesh, each.placements) for each in alike}) > 1:
                remedy = "Put the optimizer itself in the state, in place of its state_dict()"
                return self._fault(node, f"could be sharded in several ways. {remedy}")
            parameter = alike[0]
        check_repeats(saved, saved.count, node.where)
        if parameter is None or not shape:
            new = targets.new_tensor(shape, dtype, torch.device("cpu"))
        elif shape == parameter.shape:
            new = torch.empty_like(parameter.detach(), dtype=dtype)
        else:
            new = parameter.detach().new_empty(shape, dtype=dtype)
        return self._match_array(new, node)


def _call(setter: Callable[[Any], object], target: Any, result: _Result) -> Any:
    setter(result())
    return target


def _take(entries: dict[Any, Node], key: Any) -> Node | None:
    """`torch.distributed.checkpoint` saves every key as text."""
    return entries.pop(key if key in entries else str(key), None)


def _is_a(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _is_distributed(value: Any) -> bool:
    if not is_tensor(value):
        return False
    from archiver.codecs.torch import ranks

    return ranks.is_distributed(value)


def _is_array(value: Any) -> bool:
    """Whether a value is filled by writing to its memory. Any other array is replaced."""
    if is_tensor(value):
        from archiver.codecs.torch import targets

        if _is_distributed(value):
            return True
        is_dense = targets.has_memory(value)
    else:
        is_plain = type(value) in (np.ndarray, np.memmap)
        is_dense = is_plain and value.flags.writeable and not value.dtype.hasobject
    return is_dense and not footprint(value).repeats()


def _is_generator(value: Any) -> bool:
    is_numpys = any(_is_a(value, "numpy.random", name) for name in ("Generator", "RandomState"))
    return is_numpys or type(value) is random.Random or _is_a(value, "torch", "Generator")


def _is_optimizer_state(value: Any) -> bool:
    if not isinstance(value, dict) or not isinstance(value.get("state"), dict):
        return False
    groups = value.get("param_groups")
    return type(groups) is list and all(isinstance(g, Mapping) and "params" in g for g in groups)


def _holds(root: Any, is_wanted: Callable[[Any], bool]) -> bool:
    """Whether a value, or anything in its dicts, lists and tuples, is of some kind."""
    pending, seen = [root], set()
    while pending:
        if is_wanted(value := pending.pop()):
            return True
        if id(value) not in seen and (inner := nesting.members(value)):
            seen.add(id(value))
            pending += inner.values()
    return False


def _has_parts(value: Any) -> bool:
    """Whether a value holds something to fill in place. If not, the saved value replaces it."""

    def is_part(each: Any) -> bool:
        is_object = isinstance(each, PerRank) or nesting.is_stateful(each)
        return is_object or _is_array(each) or _is_generator(each) or _is_optimizer_state(each)

    return _holds(value, is_part)


def _shards(target: Any) -> list[tuple[list[int] | None, Any]]:
    if not is_tensor(target):
        return [(None, target)]
    from archiver.codecs.torch import ranks, targets

    shards = ranks.local_shards(target)
    if not all(targets.has_memory(local) for _, local in shards):
        raise ValueError("its shard is not a plain tensor")
    return [*shards]


def _updated(old: Any, result: _Result) -> Any:
    """Return the new value. A list, a dict or a random generator takes it on in place."""
    if type(new := result()) is not type(old):
        return new
    if isinstance(old, dict):
        old.clear()
        old.update(new)
    elif type(old) is list:
        old[:] = new
    elif type(old) is random.Random:
        old.setstate(new.getstate())
    elif _is_a(old, "numpy.random", "Generator"):
        old.bit_generator.state = new.bit_generator.state
    elif _is_a(old, "numpy.random", "RandomState") or _is_a(old, "torch", "Generator"):
        old.set_state(new.get_state())
    else:
        return new
    return old
