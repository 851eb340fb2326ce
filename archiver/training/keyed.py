"""The containers of a `Batch`, which hold several features in one tensor as torchrec's do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

Change = Callable[[torch.Tensor], torch.Tensor]
_Self = TypeVar("_Self", bound="Movable")


class Movable:
    """The base class of containers of tensors. A subclass implements `_map`."""

    def _map(self: _Self, change: Change) -> _Self:
        raise NotImplementedError

    def to(self: _Self, device: Any, non_blocking: bool = False) -> _Self:
        """Move the tensors to a device. The reserved columns of a batch stay where they are.

        Args:
            device: A torch device, or its name.
            non_blocking: Copy asynchronously where possible, as in `torch.Tensor.to`.

        Returns:
            A new object of the same class.

        Raises:
            RuntimeError: torch does not know the device.
        """
        return self._map(lambda tensor: tensor.to(device=device, non_blocking=non_blocking))

    def pin_memory(self: _Self) -> _Self:
        """Copy the tensors to pinned memory. `DataLoader(pin_memory=True)` calls this.

        Returns:
            A new object of the same class.

        Raises:
            RuntimeError: torch has no accelerator.
        """
        return self._map(lambda tensor: tensor.pin_memory())

    def record_stream(self, stream: Any) -> None:
        """Call `torch.Tensor.record_stream` on each tensor that is on an accelerator.

        Args:
            stream: The stream that uses the tensors.
        """

        def record(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.is_cpu:
                tensor.record_stream(stream)
            return tensor

        self._map(record)


class KeyedTensor(Movable):
    """Several dense features, side by side in one matrix. Index it by a feature's name."""

    def __init__(
        self, keys: Sequence[str], length_per_key: Sequence[int], values: torch.Tensor
    ) -> None:
        self._keys, self._widths, self._values = list(keys), list(length_per_key), values

    def keys(self) -> list[str]:
        """List the features.

        Returns:
            Their names, in order.
        """
        return list(self._keys)

    def length_per_key(self) -> list[int]:
        """List the widths of the features.

        Returns:
            The number of columns of each feature, in the order of `keys()`.
        """
        return list(self._widths)

    def values(self) -> torch.Tensor:
        """Get all features at once.

        Returns:
            A matrix with the rows of the batch and the columns of all features.
        """
        return self._values

    def to_dict(self) -> dict[str, torch.Tensor]:
        """Split the matrix into its features.

        Returns:
            Each feature's columns, by name.
        """
        return dict(zip(self._keys, self._values.split(self._widths, dim=1)))

    def __getitem__(self, key: str) -> torch.Tensor:
        """Return one feature's columns of the matrix.

        Args:
            key: The feature's name.

        Returns:
            A view of `values()`.

        Raises:
            KeyError: There is no such feature.
        """
        return self.to_dict()[key]

    def __repr__(self) -> str:
        return f"KeyedTensor({self._keys}, shape={list(self._values.shape)})"

    def _map(self, change: Change) -> KeyedTensor:
        return KeyedTensor(self._keys, self._widths, change(self._values))


class _Jagged(Movable):
    def __init__(
        self, values: torch.Tensor, lengths: torch.Tensor, weights: torch.Tensor | None = None
    ) -> None:
        self._values, self._lengths, self._weights = values, lengths, weights

    def values(self) -> torch.Tensor:
        """Get the values.

        Returns:
            A tensor with the values of all rows, one row after another.
        """
        return self._values

    def lengths(self) -> torch.Tensor:
        """Get the lengths of the rows.

        Returns:
            A tensor with the number of values in each row.
        """
        return self._lengths

    def offsets(self) -> torch.Tensor:
        """Compute where each row starts in `values()`.

        Returns:
            A tensor with the start of each row, followed by the end of the last row.
        """
        ends = self._lengths.cumsum(0, dtype=self._lengths.dtype)
        return torch.cat([ends.new_zeros(1), ends])

    def weights(self) -> torch.Tensor:
        """Get the weights.

        Returns:
            A weight for each value. They are all 1 if the features have no weights.
        """
        if self._weights is None:
            return self._values.new_ones(len(self._values), dtype=torch.float32)
        return self._weights

    def weights_or_none(self) -> torch.Tensor | None:
        """Get the weights, if there are any.

        Returns:
            A weight for each value, or None if the features have no weights.
        """
        return self._weights

    def _changed(self, change: Change) -> tuple[Any, Any, Any]:
        weights = None if self._weights is None else change(self._weights)
        return change(self._values), change(self._lengths), weights


class JaggedTensor(_Jagged):
    """One feature whose rows differ in length. `lengths()` counts each row's `values()`."""

    def __repr__(self) -> str:
        return f"JaggedTensor(rows={len(self._lengths)}, shape={list(self._values.shape)})"

    def _map(self, change: Change) -> JaggedTensor:
        return JaggedTensor(*self._changed(change))


class KeyedJaggedTensor(_Jagged):
    """Several features whose rows differ in length. Index it by a feature's name.

    The tensors hold all rows of the first feature, then all rows of the second, and so on.
    """

    def __init__(
        self,
        keys: Sequence[str],
        length_per_key: Sequence[int],
        values: torch.Tensor,
        lengths: torch.Tensor,
        weights: torch.Tensor | None = None,
    ) -> None:
        super().__init__(values, lengths, weights)
        # Kept as numbers, since summing the lengths would wait for an accelerator.
        self._keys, self._counts = list(keys), list(length_per_key)

    def keys(self) -> list[str]:
        """List the features.

        Returns:
            Their names, in order.
        """
        return list(self._keys)

    def length_per_key(self) -> list[int]:
        """Count the values of each feature.

        Returns:
            The totals over all rows, in the order of `keys()`.
        """
        return list(self._counts)

    def stride(self) -> int:
        """Count the rows.

        Returns:
            The number of rows in the batch.
        """
        return len(self._lengths) // max(len(self._keys), 1)

    def to_dict(self) -> dict[str, JaggedTensor]:
        """Split this into its features.

        Returns:
            Each feature as a `JaggedTensor`, by name.
        """
        parts = [
            self._values.split(self._counts),
            self._lengths.split([self.stride()] * len(self._keys)),
        ]
        if self._weights is not None:
            parts.append(self._weights.split(self._counts))
        return {key: JaggedTensor(*tensors) for key, *tensors in zip(self._keys, *parts)}

    def __getitem__(self, key: str) -> JaggedTensor:
        """Return one feature.

        Args:
            key: The feature's name.

        Returns:
            A `JaggedTensor` of views of this object's tensors.

        Raises:
            KeyError: There is no such feature.
        """
        return self.to_dict()[key]

    def __repr__(self) -> str:
        return f"KeyedJaggedTensor({self._keys}, rows={self.stride()}, values={len(self._values)})"

    def _map(self, change: Change) -> KeyedJaggedTensor:
        return KeyedJaggedTensor(self._keys, self._counts, *self._changed(change))
