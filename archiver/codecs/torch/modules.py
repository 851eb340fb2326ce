"""Run a module's own `load_state_dict` on tensors that have not been read yet.

The state dict holds placeholders: real tensors whose storage is empty. Copying one to a parameter
is put off, so that all keys are checked first, and all bytes then go straight to their place.

Invariant: no other torch call sees a placeholder before it has been read, or a parameter before
its pending copy has been made. So a load hook works on the right values.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from archiver.codecs.numpy.unloaded import Unloaded
from archiver.codecs.torch import targets
from archiver.codecs.torch.memory import CPU

EXTRA_STATE = "_extra_state"
_HELD_BYTES = 32 << 20
"""How much that hooks have computed may wait for its copy."""
_TORCH_COMPLAINT = "Error(s) in loading state_dict"
_ONLY_DESCRIBE = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "layout")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point),
    Tensor.requires_grad.__get__,
    torch._C._set_grad_enabled,
}
_IS_META = Tensor.is_meta.__get__


class Members(NamedTuple):
    """What can be told of a module without running its code."""

    tensors: dict[str, Tensor]
    """By their keys in its state dict."""
    unsaved: dict[str, Tensor]
    """Its buffers that are not persistent."""
    extra_states: list[str]
    hooked: tuple[str, ...]
    """The prefixes under which its own code may change keys and shapes."""
    judges_keys: bool
    """Whether it has a hook that may excuse a missing or an unexpected key."""


def members_of(root: Module) -> Members:
    tensors, unsaved = dict[str, Tensor](), dict[str, Tensor]()
    extra_states, judges_keys = [], False
    hooked = [""] if _overrides(root, "load_state_dict") else []
    for name, module in root.named_modules(remove_duplicate=False):
        prefix = f"{name}." if name else ""
        tensors |= {prefix + k: v for k, v in module._parameters.items() if v is not None}
        for key, buffer in module._buffers.items():
            if buffer is not None:
                is_saved = key not in module._non_persistent_buffers_set
                (tensors if is_saved else unsaved)[prefix + key] = buffer
        if _overrides(module, "set_extra_state"):
            extra_states.append(prefix + EXTRA_STATE)
        if module._load_state_dict_pre_hooks or _overrides(module, "_load_from_state_dict"):
            hooked.append(prefix)
        judges_keys |= bool(module._load_state_dict_post_hooks)
    return Members(tensors, unsaved, extra_states, tuple(hooked), judges_keys)


def _overrides(module: Module, name: str) -> bool:
    return name in vars(module) or getattr(type(module), name) is not getattr(Module, name)


def load_state(module: Module, state: Mapping[str, Any]) -> tuple[list[str], list[str], list[str]]:
    """Return the missing keys, the unexpected keys, and torch's other complaints."""
    seen: list[Any] = [[], []]
    hooks = module._load_state_dict_post_hooks
    hooks[-1] = lambda _, keys: seen.__setitem__(slice(None), keys)  # An error would lose them.
    try:
        missing, unexpected, *_ = module.load_state_dict(state, strict=False) or seen
        return list(missing), list(unexpected), []
    except RuntimeError as error:
        if not str(error).startswith(_TORCH_COMPLAINT):
            raise
        return seen[0], seen[1], [line.strip() for line in str(error).split("\n\t")[1:]]
    finally:
        del hooks[-1]


class Deferring(TorchFunctionMode):
    """While it is active, placeholders may be used. Then call `read_kept` and `take_reads`.

    Args:
        fill: Reads saved arrays into tensors, and gives memory to those on `meta`.
        materialise: Gives memory to a tensor on `meta`.
    """

    def __init__(
        self,
        fill: Callable[[Sequence[tuple[Unloaded, Tensor]]], None],
        materialise: Callable[[Tensor], None],
    ) -> None:
        super().__init__()
        self._fill, self._materialise = fill, materialise
        self._unread: weakref.WeakKeyDictionary[Any, Unloaded] = weakref.WeakKeyDictionary()
        """By the placeholder's storage, since `Parameter(tensor)` makes an alias unseen."""
        self._reads: list[tuple[Unloaded, Tensor]] = []
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._waiting: set[Any] = set()
        """The storages that those two lists will change."""
        self._held_bytes = 0
        self.has_written = False
        self.failure: Exception | None = None
        """An error of `fill`, which torch would report as a complaint of its own."""

    def placeholder(self, saved: Unloaded, dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(tuple(saved.shape), dtype=dtype, device=CPU)
        if saved.nbytes:
            self._unread[tensor.untyped_storage().resize_(0)] = saved
        return tensor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == _IS_META and targets.has_memory(args[0]):
            return False  # It gets memory when it is copied to, so torch need not warn.
        if func in (Tensor.copy_, Tensor.module_load) and len(args) > 1 and self._defer(*args[:2]):
            if func is Tensor.copy_:
                return args[0]
            self._flush()
            return args[0].detach()
        if func not in _ONLY_DESCRIBE:
            self._settle(tree_leaves((args, kwargs)))
            self.has_written |= func is Tensor.copy_
        return func(*args, **kwargs or {})

    def _defer(self, target: Any, source: Any) -> bool:
        if not (targets.has_memory(target) and targets.has_memory(source)):
            return False
        if target is source:  # A hook has used the present value as a default.
            return True
        storage = target.untyped_storage()
        if storage in self._unread or source.is_meta or targets.footprint(target).repeats():
            return False
        saved = self._unread.get(source.untyped_storage())
        if saved and target.shape == source.shape and targets.can_cast(source.dtype, target.dtype):
            self._reads.append((saved, target))
        else:
            self._settle([source, target])
            self._held_bytes += source.nbytes
            is_held = self._held_bytes <= _HELD_BYTES
            self._copies.append((source.detach().clone() if is_held else source, target))
            if not is_held:
                self._flush()
                return True
        self._waiting.add(storage)
        return True

    def _settle(self, values: Sequence[Any]) -> None:
        storages = [each.untyped_storage() for each in values if targets.has_memory(each)]
        if not self._waiting.isdisjoint(storages):
            self._flush()
        self._read(storages)

    def _read(self, storages: Sequence[Any]) -> None:
        self._guarded(list(self._opened(storages)))

    def _opened(self, storages: Sequence[Any]) -> Iterator[tuple[Unloaded, Tensor]]:
        for storage in storages:
            if saved := self._unread.pop(storage, None):
                tensor = torch.empty(0, dtype=targets.dtype_of(saved), device=CPU)
                yield saved, tensor.set_(storage.resize_(saved.nbytes), 0, tuple(saved.shape))

    def _guarded(self, reads: list[tuple[Unloaded, Tensor]]) -> None:
        try:
            if self.failure:
                raise self.failure
            if reads:
                self._fill(reads)
        except Exception as error:
            self.failure = error
            raise

    def _flush(self) -> None:
        copies, reads, self._copies, self._reads = self._copies, self._reads, [], []
        self._waiting, self._held_bytes = set(), 0
        self.has_written |= bool(copies or reads)
        for source, target in copies:
            self._materialise(target)
            with torch.inference_mode(target.is_inference()), torch.no_grad():
                target.copy_(source)
        self._guarded(reads)

    def read_kept(self) -> None:
        """Read the placeholders that a hook has kept. Drop the state dicts before this."""
        if self._unread:
            gc.collect()
            self._read(list(self._unread))

    def take_reads(self) -> list[tuple[Unloaded, Tensor]]:
        """Make the pending copies of computed values, and return the reads that are left to do."""
        reads, self._reads = self._reads, []
        self._flush()
        return reads
