"""The error that is also torch's own. It cannot be in `archiver.errors`, which imports no torch."""

from __future__ import annotations

import torch

from archiver.errors import OutOfMemoryError, RebuildError


class DeviceMemoryError(OutOfMemoryError, RebuildError, torch.OutOfMemoryError):
    """The tensors do not fit on their device."""
